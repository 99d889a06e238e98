# A run's config.yaml in format 1, with a ViT as a timm backbone and a smooth L1 loss that only its beta chooses.
version: 1
device: cpu
ops: auto
data:
  train: ['builtin:shapes']
  val: []
  images: null
  val_fraction: 0.15
  split_seed: 0
  keep_classes: []
  drop_classes: []
  rename_classes: {}
  drop_bad_records: false
  format: null
  box_format: null
  coordinates: null
  crowds: ignore
  default_class: null
  class_attribute: null
  repeat_threshold: 0.0
  workers: null
augment:
  flip: 0.5
  vertical_flip: 0.0
  quarter_turn: 0.0
  swap_classes: []
  swap_keypoints: []
  random_crop: null
  scale_jitter: [1.0, 1.0]
  crop: null
  min_visible: 0.25
  colour: {brightness: 0.0, contrast: 0.0, saturation: 0.0, hue: 0.0}
  transforms: []
model:
  weights: null
  weights_classes: null
  input:
    short_side: 128
    max_side: 160
    tiles: null
    resize: pillow
    channels: rgb
    mean: [123.675, 116.28, 103.53]
    std: [58.395, 57.12, 57.375]
    exif: apply
    white_level: null
  backbone:
    type: timm
    options: {}
    name: test_vit
    drop_path: 0.0
    depth: 10
    width: 8
    weights: null
    norm: bn
    norm_eps: 1.0e-05
    frozen_stages: 0
    stride_in_1x1: false
  neck:
    type: fpn
    options: {}
    channels: 16
    norm: none
  rpn:
    box_loss: null
    smooth_l1_beta: 0.25
    box_loss_weight: null
    type: standard
    convs: 1
    norm: none
    anchors:
      sizes:
      - [24.0]
      - [48.0]
      - [96.0]
      - [192.0]
      - [384.0]
      ratios: [0.5, 1.0, 2.0]
      placement: exact
    positive_iou: 0.7
    negative_iou: 0.3
    samples: 128
    positive_fraction: 0.5
    sparse_backward: true
    nms_iou: 0.7
    train_proposals: {per_level: 200, per_image: 100}
    test_proposals: {per_level: 200, per_image: 100}
  roi_align: {aligned: true, sampling_ratio: 2}
  box_head:
    type: standard
    options: {}
    pool_size: 7
    box_loss: null
    smooth_l1_beta: 0.0
    box_loss_weight: null
    convs: 0
    conv_channels: 256
    norm: none
    fcs: 2
    fc_channels: 32
    positive_iou: 0.5
    cascade_ious: []
    agnostic_boxes: false
    agnostic_nms: false
    samples: 48
    positive_fraction: 0.25
    score_threshold: 0.05
    nms_iou: 0.5
    min_size: 0.01
    max_detections: 100
  mask_head:
    type: standard
    options: {}
    pool_size: 14
    convs: 2
    channels: 16
    upsample_channels: null
    norm: none
    targets: exact
    paste: exact
  keypoint_head: null
train:
  epochs: null
  max_steps: 300
  batch_size: 4
  accumulate: 1
  seed: 0
  precision: auto
  compile: false
  gradient_checkpointing: false
  sync_bn: false
  optimizer: {type: adamw, lr: 0.0015, lr_batch_size: null, backbone_factor: 1.0, weight_decay: 0.05, momentum: 0.9}
  schedule:
    type: cosine
    warmup: 0.1
    milestones: [0.6666666666666666, 0.9166666666666666]
    gamma: 0.1
  clip_norm: 5.0
  ema: 0.99
  eval_every: 100.0
  patience: null
  save_every_minutes: 10.0
  log_every: 10
inference: {batch_size: null}
