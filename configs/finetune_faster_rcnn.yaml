# Fine-tunes a COCO-trained Faster R-CNN on a few hundred images.
# The architecture comes with the weights.
model:
  weights: torchvision/fasterrcnn_resnet50_fpn_v2
  mask_head: null

augment:
  scale_jitter: [0.8, 1.0]

train:
  epochs: 20
  batch_size: 4
  optimizer: {type: adamw, lr: 1e-4, lr_batch_size: 4, weight_decay: 0.05}
  schedule: {type: cosine, warmup: 0.1}
  clip_norm: 5
