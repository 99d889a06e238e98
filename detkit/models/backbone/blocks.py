# MOVED
from detkit.models.gradient_checkpointing import checkpoint_block  # noqa
from detkit.models.gradient_checkpointing import residual_blocks  # noqa
