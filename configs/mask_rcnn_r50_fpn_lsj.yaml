# Mask R-CNN with large-scale jitter (Ghiasi et al., 2021).
# A long recipe for COCO, from scratch, on 8 GPUs or more.
model:
  input: {short_side: 1024, max_side: 1024}
  backbone: {type: resnet, depth: 50, norm: bn, frozen_stages: 0}
  neck: {type: fpn, channels: 256, norm: bn}
  rpn: {convs: 2}
  box_head: {type: standard, convs: 4, norm: bn, fcs: 1, fc_channels: 1024, samples: 512}
  mask_head: {type: standard, convs: 4, channels: 256, norm: bn}

augment:
  scale_jitter: [0.1, 2.0]
  crop: [1024, 1024]

train:
  epochs: 100
  batch_size: 64
  sync_bn: true
  optimizer: {type: sgd, lr: 0.1, lr_batch_size: 64, momentum: 0.9, weight_decay: 4e-5}
  schedule: {type: step, warmup: 0.003, milestones: [0.889, 0.963]}
  eval_every: 5
  log_every: 20
