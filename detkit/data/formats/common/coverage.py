# MOVED
from detkit.data.formats.common.builder import Coverage  # noqa
