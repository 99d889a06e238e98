# MOVED
from detkit.engine.writers import LogEntry  # noqa
from detkit.engine.writers import ROWS_FILE  # noqa
from detkit.engine.writers import read_rows  # noqa
