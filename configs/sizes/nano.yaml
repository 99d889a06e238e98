# model.size=nano: the fastest model, on a ResNet-18.
model:
  backbone: {type: resnet, depth: 18, weights: timm/resnet18.a1_in1k}
  # A mask or keypoint head, if the labels call for one, has as many channels as the neck.
  neck: {channels: 64}
  box_head: {conv_channels: 64, fc_channels: 256}

# The resolution and the length of the run are chosen from the data, within these limits.
budget:
  short_sides: [320, 640]
  small_object_side: 24
  cpu_crop: 384
  cpu_minutes: 10
