import gc
import multiprocessing
import os
import shutil

import pytest
import torch

import detkit
import detkit.onnx  # before a test imports a runtime: it turns their usage reports off
from detkit.data.shapes import draw_shapes
from detkit.ops import dispatch
from detkit.ops.cuda import kernel
from tests.helpers import add_keypoints
from tests.ops.cuda.host import Host


def pytest_addoption(parser):
    methods = multiprocessing.get_all_start_methods()
    parser.addoption("--start-method", choices=methods, help="how processes start; Windows and macOS have spawn")


def pytest_configure(config):
    if method := config.getoption("--start-method"):
        multiprocessing.set_start_method(method)
    if hasattr(config, "workerinput"):  # pytest-xdist's workers share the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    # The tutorial is the longest test. If it came last, the other workers would idle beside it.
    items.sort(key=lambda item: item.name != "test_the_tutorial")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search all that torch and timm have imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log paths that are not UTF-8, which pytest-xdist cannot send between its processes."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    """Commands write to runs/ by default."""
    monkeypatch.chdir(tmp_path_factory.mktemp("working"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A dataset of 8 training and 4 validation images. Do not change it."""
    folder = tmp_path_factory.mktemp("shapes")
    draw_shapes(folder, train=8, val=4)
    add_keypoints(folder)
    return folder


@pytest.fixture(scope="session")
def run(shapes, tmp_path_factory):
    """A finished run, long enough to detect something."""
    overrides = ["train.max_steps=60", "train.batch_size=2", "train.eval_every=5", "device=cpu"]
    return detkit.train("quickstart", shapes, tmp_path_factory.mktemp("run"), overrides)


@pytest.fixture(scope="session")
def photo_file(run, shapes):
    """The validation image in which `run` finds most. Which one that is depends on the CPU and its threads."""
    detector = detkit.load(run.checkpoint)
    return max(sorted(shapes.glob("images/val_*")), key=lambda path: len(detector(path)))


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return tmp_path_factory.mktemp("libraries")


@pytest.fixture
def forget_trials():
    """The verdicts on the kernels last for the process, and these tests change what they would be."""
    caches = dispatch.kernel_fault, dispatch._say_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def host(libraries, forget_trials, monkeypatch):
    """While it lasts, the kernels take CPU tensors."""
    host = Host(libraries)
    monkeypatch.setattr(kernel, "launch", host.launch)
    return host


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each place where the kernels can run."""
    if request.param == "gpu":
        return torch.device("cuda", torch.cuda.device_count() - 1)
    request.getfixturevalue("host")
    return torch.device("cpu")
