# MOVED
from detkit.data.transforms.geometry import resize  # noqa
