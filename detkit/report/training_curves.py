# MOVED
from detkit.report.charts import LogRow  # noqa
from detkit.report.charts import training_curves  # noqa
from detkit.report.charts import _ap_lines  # noqa
from detkit.report.charts import _loss_term_lines  # noqa
from detkit.report.charts import _series  # noqa
from detkit.report.charts import _is_finite  # noqa
