# MOVED
from detkit.config.resolver import dump_config  # noqa
from detkit.config.resolver import dump_tree  # noqa
from detkit.config.resolver import load_config  # noqa
from detkit.config.resolver import with_skeleton  # noqa
