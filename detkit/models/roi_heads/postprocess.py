# MOVED
from detkit.models.roi_heads.box_head import select_detections  # noqa
