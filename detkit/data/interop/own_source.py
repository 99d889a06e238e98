# MOVED
from detkit.data.interop.own_dataset import OwnSource  # noqa
