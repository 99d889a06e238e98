# MOVED
from detkit.models.detector import folded_copy  # noqa
