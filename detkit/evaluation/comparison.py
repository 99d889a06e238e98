# MOVED
from detkit.evaluation.metrics import Comparison  # noqa
from detkit.evaluation.metrics import LONGEST_VALUE  # noqa
from detkit.evaluation.metrics import SPEEDS  # noqa
from detkit.evaluation.metrics import format_comparison  # noqa
from detkit.evaluation.metrics import _ap_rows  # noqa
from detkit.evaluation.metrics import _speed_rows  # noqa
from detkit.evaluation.metrics import _setting_rows  # noqa
from detkit.evaluation.metrics import _setting  # noqa
from detkit.evaluation.metrics import _compared_class_rows as _class_rows  # noqa
from detkit.evaluation.metrics import _conclusion as _verdict  # noqa
