# MOVED
from detkit.config.model import InputConfig  # noqa
from detkit.config.model import TilesConfig  # noqa
