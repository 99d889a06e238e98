# model.size=small: the default on a CPU, on DINOv2-S.
model:
  backbone: {type: vit, name: vit_small_patch14_dinov2, weights: facebook/dinov2-small}
  # A mask or keypoint head, if the labels call for one, has as many channels as the neck.
  neck: {channels: 64}
  box_head: {conv_channels: 64, fc_channels: 256}

# The resolution and the length of the run are chosen from the data, within these limits.
budget:
  short_sides: [320, 640]
  small_object_side: 24
  cpu_crop: 384
  cpu_minutes: 19
