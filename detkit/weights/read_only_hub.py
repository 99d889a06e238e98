# MOVED
from detkit.weights.download import HUB_CACHE_VARIABLES  # noqa
from detkit.weights.download import is_hub_cache_read_only  # noqa
from detkit.weights.download import fetch_without_hub_cache  # noqa
