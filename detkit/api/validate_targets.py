# MOVED
from detkit.api.custom_loop import validate_targets  # noqa
