# MOVED
from detkit.engine.device import install_advice  # noqa
from detkit.engine.device import query_gpu  # noqa
