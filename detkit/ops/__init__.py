"""The detection ops. Exported here are the forms that check their arguments, for use in your own code."""

from detkit.ops.checked import roi_align

__all__ = ["roi_align"]
