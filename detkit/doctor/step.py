# MOVED
from detkit.doctor.compute import LEARNING_RATE  # noqa
from detkit.doctor.compute import PLAINEST  # noqa
from detkit.doctor.compute import check_step  # noqa
from detkit.doctor.compute import _is_close  # noqa
from detkit.doctor.compute import _run_step  # noqa
from detkit.doctor.compute import _draw_batch  # noqa
from detkit.doctor.compute import _draw_rectangles  # noqa
