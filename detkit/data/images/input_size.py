# MOVED
from detkit.data.images.scaling import input_scale  # noqa
from detkit.data.images.scaling import resized_size  # noqa
from detkit.data.images.scaling import scaled_size  # noqa
