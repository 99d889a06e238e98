# MOVED
from detkit.data.merge import with_trained_classes  # noqa
