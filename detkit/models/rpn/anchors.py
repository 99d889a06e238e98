# MOVED
from detkit.models.rpn import Anchors  # noqa
