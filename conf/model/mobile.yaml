name: mobile
card:
  network: segcli.models.zoo.mobile.Mobile
  summary: the smallest and fastest to deploy
  defaults:
    widths: [16, 32, 64, 96]
    encoder: mobilenetv4_conv_small.e2400_r224_in1k
    pretrained: true
    encoder_addition: true
    output_stride: 4
  recipe:
    lr_factor: 2
    deep_supervision: 0.4
    smallest_crop: 320  # In a smaller one, nearly all of the deepest map is border.
    # The first maps are the largest, so their backward pass costs the most and teaches the least.
    frozen_in_short_runs: [stage1, stage2]
    tuned_for_other_bands: [stage1, stage2]
    freezing_needs_default: [encoder]
