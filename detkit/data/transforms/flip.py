# MOVED
from detkit.data.transforms.geometry import SideSwap  # noqa
from detkit.data.transforms.geometry import flip  # noqa
