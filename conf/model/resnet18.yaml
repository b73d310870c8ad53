name: resnet18
card:
  network: segcli.models.zoo.resnet18.PyramidSegNet
  summary: quick to predict with
  defaults:
    widths: [32, 48, 64, 96, 128]
    encoder: resnet18.a1_in1k
    pretrained: true
    encoder_addition: true
    output_stride: 2
  recipe:
    # Only the narrow decoder starts from nothing, and it can be pushed harder.
    lr_factor: 2
    deep_supervision: 0.4
    # In a short run, more steps gain more than tuning both ends of the encoder does.
    frozen_in_short_runs: [conv1, bn1, layer1, layer4]
    tuned_for_other_bands: [conv1, bn1, layer1]
    freezing_needs_default: [encoder, encoder_addition]
