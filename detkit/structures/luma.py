# MOVED
from detkit.structures.instances import LUMA_WEIGHTS  # noqa
