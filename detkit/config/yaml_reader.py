# MOVED
from detkit.config.source import read_file  # noqa
from detkit.config.source import read_overrides  # noqa
