# MOVED
from detkit.config.section import PartConfig  # noqa
