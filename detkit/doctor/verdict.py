# MOVED
from detkit.doctor.machine import Status  # noqa
from detkit.doctor.machine import CheckResult  # noqa
from detkit.doctor.machine import attempt  # noqa
