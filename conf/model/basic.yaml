name: basic
card:
  network: segcli.models.zoo.basic.Basic
  summary: the paper's SegNet-Basic
  defaults:
    widths: [64, 64, 64, 64]
    lrn: true
  offers: [any_depth, any_pooling, valid_padding]
