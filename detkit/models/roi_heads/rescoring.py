# MOVED
from detkit.models.roi_heads.mask_head import rescore  # noqa
