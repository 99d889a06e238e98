# MOVED
from detkit.data.annotations import UnlabelledClasses  # noqa
from detkit.data.annotations import is_partial  # noqa
from detkit.data.annotations import labelled_only_for  # noqa
from detkit.data.annotations import unlabelled_counts  # noqa
