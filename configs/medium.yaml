# DINOv2-S with wider heads and larger images.
# Begin your own config with `base: medium`, and change any key. detkit chooses the keys that neither
# file sets from your data and your device, and prints each choice with its reason.
model:
  size: medium
  bf16_on_cpu: true
  backbone:
    name: vit_small_patch14_dinov2
    weights: facebook/dinov2-small
    # The ViT knows what an object is, and a ResNet beside it knows where its edges are.
    cnn_weights: timm/resnet18.a1_in1k
  # GroupNorm lets new layers learn sooner. A mask or keypoint head gets the neck's width and norm.
  neck: {channels: 128, norm: gn}
  box_head:
    # Convolutions learn tight boxes from fewer objects than fully connected layers do.
    convs: 2
    conv_channels: 128
    norm: gn
    fc_channels: 512
    # A cascade gives tighter boxes, for little more work.
    cascade_ious: [0.6, 0.7]
    shared_layers: true
    refined_foreground: true
    agnostic_boxes: true

# The image size and the length of the run are chosen within these limits.
budget:
  short_sides: [480, 800]
  small_object_side: 32
  cpu_crop: 448
  cpu_minutes: 60
