# MOVED
from detkit.engine.schedule import Schedule  # noqa
