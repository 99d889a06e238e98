# MOVED
from detkit.engine.checkpoint.run_folder import claim_data_decisions  # noqa
