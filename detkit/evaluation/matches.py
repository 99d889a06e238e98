# MOVED
from detkit.evaluation.matching import IOU_COUNT  # noqa
from detkit.evaluation.matching import CELLS_AT_A_TIME  # noqa
from detkit.evaluation.matching import Matches  # noqa
from detkit.evaluation.matching import read_matches  # noqa
from detkit.evaluation.matching import _of_cells  # noqa
from detkit.evaluation.matching import _flags  # noqa
from detkit.evaluation.matching import _without_collections  # noqa
