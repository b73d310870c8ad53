name: mobile
card:
  network: segcli.models.zoo.mobile.Mobile
  summary: the smallest and fastest to deploy
  defaults:
    widths: [16, 32, 64, 96]
    encoder: mobilenetv4_conv_small.e2400_r224_in1k
    pretrained: true
    encoder_addition: true
    output_stride: 2
  recipe:
    lr_factor: 2
    deep_supervision: 0.4
