# MOVED
from detkit.config.validation import all_keys  # noqa
from detkit.config.validation import sections_of  # noqa
