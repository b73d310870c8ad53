name: mini
card:
  network: segcli.models.zoo.mini.Mini
  summary: tiny, and needs no download
  defaults:
    widths: [16, 32, 64, 96]
  offers: [any_depth, any_pooling, valid_padding]
