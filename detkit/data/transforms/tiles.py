# MOVED
from detkit.data.transforms.geometry import tile_windows  # noqa
from detkit.data.transforms.geometry import tiles_of  # noqa
