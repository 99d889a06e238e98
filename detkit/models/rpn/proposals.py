# MOVED
from detkit.models.rpn import Proposals  # noqa
