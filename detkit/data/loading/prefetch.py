# MOVED
from detkit.data.loading.loader import copied_ahead  # noqa
