# MOVED
from detkit.models.rpn import RPN  # noqa
from detkit.models.rpn import RpnOutputs  # noqa
