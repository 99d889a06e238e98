# MOVED
from detkit.models.roi_heads.roi_head import pyramid_level  # noqa
