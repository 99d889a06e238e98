import pytest

from tests.simulated_gpu.building import missing_requirement
from tests.simulated_gpu.gpu import SimulatedGpu


@pytest.fixture(scope="session")
def gpu(request, tmp_path_factory):
    """One simulated GPU like a T4. Tests vary it with `dataclasses.replace`."""
    if missing := missing_requirement():
        pytest.skip(f"a simulated GPU needs {missing}")
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # pytest-xdist gives each worker a folder within the session's
        folder = folder.parent
    return SimulatedGpu(folder / "simulated-gpu")
