# A plain Faster R-CNN on a ResNet-18: a fixed baseline that runs on a CPU.
# For the best model of your own data, use `base: small`.
model:
  input: {short_side: 384, max_side: 512}
  backbone:
    type: resnet
    depth: 18
    weights: timm/resnet18.a1_in1k
    norm: frozen_bn
  neck: {type: fpn, channels: 128}
  box_head: {type: standard, fcs: 2, fc_channels: 512, samples: 128}
  mask_head: null

train:
  epochs: 10
  batch_size: 2
  optimizer: {type: adamw, lr: 3e-4, lr_batch_size: 2, weight_decay: 0.05}
  schedule: {type: cosine, warmup: 0.1}
  clip_norm: 5
