# MOVED
from detkit.api.custom_loop import make_batch  # noqa
