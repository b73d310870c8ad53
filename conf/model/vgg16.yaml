name: vgg16
card:
  network: segcli.models.zoo.vgg16.Vgg16
  summary: the paper's full SegNet
  defaults:
    widths: [64, 128, 256, 512, 512]
    encoder: vgg16_bn.tv_in1k
  offers: [any_pooling]
