# MOVED
from detkit.api.custom_loop import save  # noqa
from detkit.api.custom_loop import _detector_in  # noqa
