# What `scripts/accuracy` measures. Each `folder` lies in the one that --data names.
sets:
  CamVid: {folder: camvid, settings: [data=camvid]}
  CamVid-10: {folder: camvid, every: 37, settings: [data=camvid, data.val_share=0]}
  CamVid-10-3-strokes: {folder: camvid, every: 37, strokes: 3, settings: [data=camvid, data.val_share=0]}
  leaves: {folder: leaves, objects: 2}
  pores: {folder: pores, objects: 1}
  nuclei-15: {folder: nuclei, every: 27, objects: 1}
  nuclei: {folder: nuclei, objects: 1}
  nuclei-10: {folder: nuclei, every: 41, objects: 1}
  phase-cells: {folder: phase-cells, objects: 1}
  particles: {folder: particles, objects: 1}
  membrane: {folder: membrane}
runs:
  - {data: CamVid, model: dinov2, time: 10m, seeds: [0, 1, 2]}
  - {data: CamVid, model: resnet18, time: 10m}
  - {data: CamVid, model: mini, time: 10m, settings: [loss=nll, train.optimizer=adamw, train.fit_biases=false]}
  - {data: CamVid, model: mini, time: 10m, settings: [loss=focal, train.optimizer=adamw, train.fit_biases=false]}
  - {data: CamVid, model: vgg16, time: 5m}
  - {data: CamVid, model: dinov2, time: 5m}
  - {data: CamVid, model: mobile, time: 15m, teacher: CamVid dinov2 5m, int8: true}
  - {data: CamVid, model: dinov2, time: 30m}
  - {data: CamVid, model: dinov2, time: 1h}
  - {data: CamVid, model: resnet18, time: 1h}
  - {data: CamVid, model: basic, time: 1h}
  - {data: CamVid-10, model: dinov2, time: 3m, seeds: [0, 1, 2]}
  - {data: CamVid-10, model: resnet18, time: 3m}
  - {data: CamVid-10, model: dinov2, time: 6m}
  - {data: CamVid-10, model: dinov2, time: 20m}
  - {data: CamVid-10, model: dinov2, time: 6m, unlabelled: true}
  - {data: CamVid-10, model: mobile, time: 10m, teacher: CamVid-10 dinov2 6m, unlabelled: true}
  - {data: CamVid-10-3-strokes, model: dinov2, time: 6m}
  - {data: leaves, model: dinov2, time: 4m}
  - {data: leaves, model: resnet18, time: 4m}
  - {data: pores, model: dinov2, time: 4m}
  - {data: pores, model: resnet18, time: 4m, seeds: [0, 1, 2]}
  - {data: pores, model: mobile, time: 4m}
  - {data: nuclei-15, model: dinov2, time: 4m}
  - {data: nuclei-15, model: resnet18, time: 4m}
  - {data: nuclei, model: dinov2, time: 5m, seeds: [0, 1, 2]}
  - {data: nuclei, model: watershed, time: 5m}
  - {data: nuclei-10, model: dinov2, time: 5m, seeds: [0, 1, 2]}
  - {data: nuclei-10, model: watershed, time: 5m}
  - {data: phase-cells, model: dinov2, time: 5m, seeds: [0, 1, 2]}
  - {data: phase-cells, model: watershed, time: 5m}
  - {data: particles, model: dinov2, time: 5m, seeds: [0, 1, 2]}
  - {data: particles, model: watershed, time: 5m}
  - {data: nuclei, model: mobile, time: 5m, int8: true}
  - {data: nuclei-10, model: mobile, time: 5m, teacher: nuclei-10 dinov2 5m, unlabelled: true}
  - {data: membrane, model: dinov2, time: 4m}
  - {data: membrane, model: resnet18, time: 4m}
  - {data: membrane, model: unet, time: 4m}
  - {data: membrane, model: fpn, time: 4m}
