# MOVED
from detkit.data.loading.collate import PAD_TO  # noqa
from detkit.data.loading.collate import padded  # noqa
from detkit.data.loading.collate import training_padding  # noqa
from detkit.data.loading.collate import training_sizes  # noqa
