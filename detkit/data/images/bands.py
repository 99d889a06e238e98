# MOVED
from detkit.data.images.decoding import count_tiff_bands  # noqa
from detkit.data.images.decoding import is_tiff  # noqa
from detkit.data.images.decoding import viewable  # noqa
