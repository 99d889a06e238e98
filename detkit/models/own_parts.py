# MOVED
from detkit.models.custom_parts import build_custom_module as build_own_module  # noqa
