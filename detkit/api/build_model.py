# MOVED
from detkit.api.custom_loop import build_model  # noqa
from detkit.api.custom_loop import _require_trained_classes  # noqa
from detkit.api.custom_loop import _are_class_names  # noqa
