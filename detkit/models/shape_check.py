# MOVED
from detkit.models.custom_parts import checking as trial_of  # noqa
from detkit.models.custom_parts import freeze_unused  # noqa
from detkit.models.custom_parts import require_shapes  # noqa
from detkit.models.custom_parts import used_parameters as behind  # noqa
