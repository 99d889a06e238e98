# model.size=medium: DINOv2-S with wider heads and larger images.
model:
  backbone: {type: vit, name: vit_small_patch14_dinov2, weights: facebook/dinov2-small}
  # A mask or keypoint head, if the labels call for one, has as many channels as the neck.
  neck: {channels: 128}
  box_head: {conv_channels: 128, fc_channels: 512}

# The resolution and the length of the run are chosen from the data, within these limits.
budget:
  short_sides: [480, 800]
  small_object_side: 32
  cpu_crop: 448
  cpu_minutes: 60
