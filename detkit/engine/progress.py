# MOVED
from detkit.engine.schedule import Progress  # noqa
