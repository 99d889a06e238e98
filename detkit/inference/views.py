# MOVED
from detkit.inference.tta import TTASettings, View  # noqa
