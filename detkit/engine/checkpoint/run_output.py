# MOVED
from detkit.engine.checkpoint.run_folder import APPLIED_CONFIG  # noqa
from detkit.engine.checkpoint.run_folder import BEST  # noqa
from detkit.engine.checkpoint.run_folder import LAUNCHES  # noqa
from detkit.engine.checkpoint.run_folder import LOCK  # noqa
from detkit.engine.checkpoint.run_folder import RESOLVED_CONFIG  # noqa
from detkit.engine.checkpoint.run_folder import STATES  # noqa
from detkit.engine.checkpoint.run_folder import run_output  # noqa
