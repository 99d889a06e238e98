# MOVED
from detkit.labelling.suspects import LOWEST_SCORE  # noqa
from detkit.labelling.suspects import SCALES  # noqa
from detkit.labelling.suspects import audit_views  # noqa
from detkit.labelling.suspects import Evidence  # noqa
from detkit.labelling.suspects import _among_themselves  # noqa
from detkit.labelling.suspects import _box_iou  # noqa
from detkit.labelling.suspects import _mask_iou  # noqa
