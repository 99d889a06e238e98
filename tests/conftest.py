import pytest

import detkit
from detkit.data.shapes import draw_shapes


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A dataset of 8 training and 4 validation images. Do not change it."""
    folder = tmp_path_factory.mktemp("shapes")
    draw_shapes(folder, train=8, val=4)
    return folder


@pytest.fixture(scope="session")
def run(shapes, tmp_path_factory):
    """A finished run, long enough to detect something."""
    overrides = ["train.max_steps=60", "train.batch_size=2", "train.eval_every=5", "device=cpu"]
    return detkit.train("quickstart", shapes, tmp_path_factory.mktemp("run"), overrides)
