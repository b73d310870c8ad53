# CamVid with the 11 classes of the SegNet paper, as in github.com/alexgkendall/SegNet-Tutorial.
classes: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
colors:
  ["#808080", "#800000", "#c0c080", "#804080", "#3c28de", "#808000",
   "#c08080", "#404080", "#400080", "#404000", "#0080c0"]
ignore: 11
