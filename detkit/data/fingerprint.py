# MOVED
from detkit.data.annotations import Fingerprint  # noqa
