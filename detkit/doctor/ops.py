# MOVED
from detkit.doctor.compute import REFERENCES  # noqa
from detkit.doctor.compute import check_ops  # noqa
from detkit.doctor.compute import check_sampler  # noqa
from detkit.doctor.compute import _check_kernel  # noqa
from detkit.doctor.compute import _check_op  # noqa
from detkit.doctor.compute import _dtypes  # noqa
