# model.size=large: the most accurate model, on DINOv2-B.
model:
  backbone: {type: vit, name: vit_base_patch14_dinov2, weights: facebook/dinov2-base}
  # A mask or keypoint head, if the labels call for one, has as many channels as the neck.
  neck: {channels: 256}
  box_head: {conv_channels: 256, fc_channels: 1024}

# The resolution and the length of the run are chosen from the data, within these limits.
budget:
  short_sides: [640, 1024]
  small_object_side: 32
  cpu_crop: 512
  cpu_minutes: 240
