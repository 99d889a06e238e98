# MOVED
from detkit.report.pictures import MOST_IMAGES  # noqa
from detkit.report.pictures import MOST_MASK_IMAGES  # noqa
from detkit.report.pictures import ImageReader  # noqa
from detkit.report.pictures import WorstImage  # noqa
from detkit.report.pictures import worst_images  # noqa
from detkit.report.pictures import worst_masks  # noqa
from detkit.report.pictures import _drawn  # noqa
from detkit.report.pictures import _draw_errors  # noqa
from detkit.report.pictures import _truth_marks  # noqa
from detkit.report.pictures import _detection_marks  # noqa
from detkit.report.pictures import _truth_colour  # noqa
from detkit.report.pictures import _detection_colour  # noqa
