# MOVED
from detkit.models.rpn import OUTPUTS  # noqa
from detkit.models.rpn import RpnHead  # noqa
