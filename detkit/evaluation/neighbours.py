# MOVED
from detkit.evaluation.matching import MOST_PAIRS  # noqa
from detkit.evaluation.matching import nearby_blocks  # noqa
from detkit.evaluation.matching import _halves  # noqa
from detkit.evaluation.matching import _touches_bounds  # noqa
