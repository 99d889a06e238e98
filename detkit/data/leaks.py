"""Keeps a run from learning the images that it is scored on."""

from detkit.data.checks.inspection import Inspection


def leave_out_leaks(inspection: Inspection) -> None:
    """Leave out of training what another split has too."""
