# MOVED
from detkit.weights.foreign.state import Inert  # noqa
from detkit.weights.foreign.state import PickledArray  # noqa
from detkit.weights.foreign.state import _InertMapping  # noqa
from detkit.weights.foreign.state import load_pth  # noqa
from detkit.weights.foreign.state import load_pkl  # noqa
from detkit.weights.foreign.state import _stand_in_for  # noqa
from detkit.weights.foreign.state import _ArrayUnpickler  # noqa
from detkit.weights.foreign.state import _load_storage  # noqa
from detkit.weights.foreign.state import _rebuild_tensor  # noqa
