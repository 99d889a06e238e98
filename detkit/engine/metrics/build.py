# MOVED
from detkit.engine.writers import build_writers  # noqa
