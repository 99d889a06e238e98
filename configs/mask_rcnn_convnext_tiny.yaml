# Mask R-CNN on a timm backbone. One override chooses any other timm model, like
# model.backbone.name=swin_tiny_patch4_window7_224.
model:
  input: {short_side: 800, max_side: 1333}
  backbone: {type: timm, name: convnext_tiny, drop_path: 0.2, frozen_stages: 0}
  neck: {type: fpn, channels: 256}
  box_head: {type: standard, fc_channels: 1024, samples: 512}
  mask_head: {type: standard, convs: 4, channels: 256}

augment:
  scale_jitter: [0.6, 1.0]

train:
  epochs: 36
  batch_size: 16
  optimizer: {type: adamw, lr: 1e-4, lr_batch_size: 16, weight_decay: 0.05}
  schedule: {type: cosine, warmup: 0.01}
  clip_norm: 5
  log_every: 20
