name: dinov2
card:
  network: segcli.models.zoo.dinov2.Dinov2
  summary: usually the most accurate, above all with few labels
  defaults:
    widths: [32, 48, 64, 96]
    encoder: vit_small_patch14_dinov2
    pretrained: true
    encoder_addition: true
    output_stride: 2
  offers: [patch]
  recipe:
    lr_factor: 2
    deep_supervision: 0.4
    # With every part frozen, the features are computed once.
    frozen_in_short_runs: [embedding, stage1, stage2, stage3, stage4]
    frozen_in_long_runs: [embedding, stage1, stage2, stage3, stage4]
