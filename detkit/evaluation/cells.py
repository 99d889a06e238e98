# MOVED
from detkit.evaluation.matching import Row  # noqa
from detkit.evaluation.matching import CROWDED  # noqa
from detkit.evaluation.matching import LEAST_IOU  # noqa
from detkit.evaluation.matching import Cell  # noqa
from detkit.evaluation.matching import split_if_crowded  # noqa
from detkit.evaluation.matching import _possible_matches  # noqa
from detkit.evaluation.matching import _shapes_and_boxes  # noqa
from detkit.evaluation.matching import _Groups  # noqa
