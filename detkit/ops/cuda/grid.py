# MOVED
from detkit.ops.cuda.kernel import MAX_BINS  # noqa
from detkit.ops.cuda.kernel import MAX_SAMPLING_RATIO  # noqa
from detkit.ops.cuda.kernel import Grid  # noqa
from detkit.ops.cuda.kernel import checked_grid  # noqa
