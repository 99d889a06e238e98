# A tiny Mask R-CNN, trained from scratch on shapes that detkit draws itself. It downloads nothing.
data:
  train: builtin:shapes

model:
  input: {short_side: 128, max_side: 160}
  backbone: {type: resnet, depth: 10, width: 24, norm: gn, frozen_stages: 0}
  neck: {type: fpn, channels: 48}
  rpn:
    anchors: {sizes: [[24], [48], [96], [192], [384]]}
    samples: 128
    train_proposals: {per_level: 200, per_image: 100}
    test_proposals: {per_level: 200, per_image: 100}
  box_head: {type: standard, fcs: 2, fc_channels: 192, samples: 48}
  mask_head: {type: standard, convs: 2, channels: 32}

train:
  epochs: 8
  batch_size: 4
  optimizer: {type: adamw, lr: 1.5e-3, weight_decay: 0.05}
  schedule: {type: cosine, warmup: 0.1}
  clip_norm: 5
  eval_every: 2
