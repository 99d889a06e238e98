# MOVED
from detkit.evaluation.metrics import KIND_NAMES  # noqa
from detkit.evaluation.metrics import UNDEFINED  # noqa
from detkit.evaluation.metrics import headline  # noqa
from detkit.evaluation.metrics import format_metrics  # noqa
from detkit.evaluation.metrics import with_interval  # noqa
from detkit.evaluation.metrics import figure_groups  # noqa
from detkit.evaluation.metrics import align  # noqa
from detkit.evaluation.metrics import _is_partly_labelled  # noqa
from detkit.evaluation.metrics import _summary_rows  # noqa
from detkit.evaluation.metrics import _class_rows  # noqa
from detkit.evaluation.metrics import cell  # noqa
