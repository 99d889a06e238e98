# MOVED
from detkit.weights.build import Restored  # noqa
from detkit.weights.build import model_file  # noqa
from detkit.weights.build import restore  # noqa
from detkit.weights.build import same_dataset  # noqa
from detkit.weights.build import settings_over  # noqa
