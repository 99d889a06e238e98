"""Limits on the data, far above real use. Past them a file is refused at once, instead of exhausting the machine."""

MAX_PIXELS = 178_956_970  # in an image: Pillow's own limit
MAX_SIDE = 1 << 17  # beyond it, a float32 box loses a tenth of a pixel
MAX_IMAGE_BYTES = 2 << 30
MAX_OBJECTS = 50_000  # in an image
# Drawing a polygon walks its outline: at most so many pixels, and so many times its image's width plus height.
MAX_OUTLINE, MAX_OUTLINE_PER_SIDE = 5_000_000, 1000
MAX_FOLDER_DEPTH = 6  # where labels are looked for


def is_too_large(size: tuple[int, int]) -> bool:
    return size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE
