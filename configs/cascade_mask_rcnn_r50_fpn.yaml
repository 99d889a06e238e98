# Cascade Mask R-CNN, ResNet-50 with FPN: the standard 1x recipe for COCO itself.
model:
  input: {short_side: 800, max_side: 1333}
  backbone:
    type: resnet
    depth: 50
    # The classic ImageNet weights, because timm's a1 weights do not train with SGD.
    weights: timm/resnet50.tv_in1k
    norm: frozen_bn
  neck: {type: fpn, channels: 256}
  rpn: {train_proposals: {per_image: 2000}}
  box_head: {type: standard, fc_channels: 1024, samples: 512, cascade_ious: [0.6, 0.7], agnostic_boxes: true}
  mask_head: {type: standard, convs: 4, channels: 256}

train:
  epochs: 12
  batch_size: 16
  optimizer: {type: sgd, lr: 0.02, lr_batch_size: 16, momentum: 0.9, weight_decay: 1e-4}
  # The warm-up is 1000 steps on COCO. The learning rate drops tenfold after epochs 8 and 11.
  schedule: {type: step, warmup: 0.011}
  log_every: 20
