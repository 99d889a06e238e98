# MOVED
from detkit.evaluation.results_file import Row  # noqa
from detkit.evaluation.results_file import Tail  # noqa
from detkit.evaluation.results_file import _Subject  # noqa
from detkit.evaluation.results_file import is_from_predict  # noqa
from detkit.evaluation.results_file import with_dataset_ids  # noqa
from detkit.evaluation.results_file import _with_ids  # noqa
from detkit.evaluation.results_file import _require_agreement  # noqa
from detkit.evaluation.results_file import _only_meaning  # noqa
from detkit.evaluation.results_file import _find_classes  # noqa
from detkit.evaluation.results_file import _find_images  # noqa
from detkit.evaluation.results_file import _tails  # noqa
from detkit.evaluation.results_file import _refuse_namesakes  # noqa
from detkit.evaluation.results_file import _name  # noqa
from detkit.evaluation.results_file import _id  # noqa
