# @package _global_
# SegNet-Basic as trained in arXiv 1511.00561: whole images, a fixed rate, no augmentation.
defaults:
  - override /model: basic
  - override /loss: nll

loss:
  class_weights: median
augment:
  crop: false
  rare_classes: 0
  scale: false
  hflip: false
  color: false
train:
  optimizer: sgd
  lr: 0.1
  momentum: 0.9
  weight_decay: 0
  batch_size: 12
  warmup: 0
  decay: constant
  average: 0
  recalibrate: false
