# The fastest size, on a ResNet-18.
# Begin your own config with `base: nano`, and change any key. detkit chooses the keys that neither
# file sets from your data and your device, and prints each choice with its reason.
model:
  size: nano
  bf16_on_cpu: true
  backbone: {type: resnet, depth: 18, weights: timm/resnet18.a1_in1k}
  # GroupNorm lets new layers learn sooner. A mask or keypoint head gets the neck's width and norm.
  neck: {channels: 64, norm: gn}
  box_head:
    # Convolutions learn tight boxes from fewer objects than fully connected layers do.
    convs: 2
    conv_channels: 64
    norm: gn
    fc_channels: 256
    # A cascade gives tighter boxes, for little more work.
    cascade_ious: [0.6, 0.7]
    shared_layers: true
    refined_foreground: true
    agnostic_boxes: true

# The image size and the length of the run are chosen within these limits.
budget:
  short_sides: [320, 640]
  small_object_side: 24
  cpu_crop: 384
  cpu_minutes: 10
