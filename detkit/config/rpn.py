# MOVED
from detkit.config.heads import AnchorConfig  # noqa
from detkit.config.heads import BoxLossConfig  # noqa
from detkit.config.heads import ProposalConfig  # noqa
from detkit.config.heads import RpnConfig  # noqa
