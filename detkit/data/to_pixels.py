# MOVED
from detkit.data.annotations import to_pixels  # noqa
