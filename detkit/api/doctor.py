# MOVED
from detkit.doctor.machine import examine  # noqa
