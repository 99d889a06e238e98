"""Real processes: killed, signalled, and started by torchrun."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

import detkit
from detkit.engine.checkpoint.state_file import read_state
from detkit.evaluation.metrics import by_kind
from detkit.weights.file import read_checkpoint
from tests.engine.recipes import FEW_DETECTIONS, TINY, VIT, assert_same_run
from tests.helpers import ROOT, rows_of

pytestmark = pytest.mark.slow
FAULTY, TRAIN, EVAL = ROOT / "tests/engine/faulty.py", ROOT / "tools/train.py", ROOT / "tools/eval.py"
CLOCKED = ROOT / "tests/engine/clocked.py"
LONG = [*TINY, "train.max_steps=48", "train.log_every=3"]
PAIR = [*TINY, "train.max_steps=8", "train.log_every=1", "train.sync_bn=true"]
PAIR += ["model.box_head.cascade_ious=[0.6]", "model.keypoint_head={convs: 1, channels: 8}"]


def start(*command, fault="", **variables):
    environment = os.environ | {"FAULT": fault, "OMP_NUM_THREADS": "1"}
    environment |= {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment, start_new_session=True, **pipes)


def finish(process, status=0):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert process.returncode == status, errors
    return out, errors


def torchrun(processes, *options):
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    options = options if any("port" in option for option in options) else (*options, f"--master-port={free_port()}")
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *loopback, *options]


def two_nodes():
    port = f"--master-port={free_port()}"
    return [torchrun(1, "--nnodes=2", f"--node-rank={node}", port) for node in (0, 1)]


def start_ranks(count, *command, fault=""):
    """The ranks get torchrun's variables without torchrun, which would import torch once more."""
    world = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(*command, fault=fault, RANK=rank, LOCAL_RANK=rank, **world) for rank in range(count)]


def run_ranks(count, *command, fault=""):
    """Rank 0's output."""
    ranks = start_ranks(count, *command, fault=fault)
    try:
        (out, errors), *others = map(finish, ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert not any(other_out for other_out, _ in others)
    return out, errors


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on(data, folder, recipe):
    return ["--config", "quickstart", "--data", data, "--out", folder, *recipe]


def wait_for_step(process, folder, step):
    while not any(f'"step": {step},' in path.read_text() for path in folder.glob("metrics.jsonl")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def train_here(shapes, folder, **options):
    """The LONG run in this process, which saves a start. It has one thread, as the others do, to get their bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return detkit.train("quickstart", shapes, folder, LONG, **options).folder
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    return train_here(shapes, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def pair(shapes, tmp_path_factory):
    """An unbroken run of two nodes."""
    folder = tmp_path_factory.mktemp("pair")
    nodes = [start(*node, TRAIN, *on(shapes, folder, PAIR)) for node in two_nodes()]
    (out, errors), (other_out, other_errors) = map(finish, nodes)
    assert "8 training images" in errors and "best weights" in out and "Warning:" not in errors
    assert "training images" not in other_errors and not other_out
    return folder


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(shapes, tmp_path, unbroken):
    draw, command = random.Random(0), [*on(shapes, tmp_path, LONG), "--resume", "data.workers=1"]
    finish(start(FAULTY, "train", *command, fault="save:0:3"), -signal.SIGKILL)
    assert list(tmp_path.glob("resume/.*.part"))
    for step in (12, 21):
        wait_for_step(process := start(TRAIN, *command), tmp_path, step)
        time.sleep(draw.uniform(0, 0.3))
        process.kill()
        finish(process, -signal.SIGKILL)
    assert_same_run(train_here(shapes, tmp_path, resume=True), unbroken)
    assert not list(tmp_path.rglob("*.part"))


def test_signals_to_the_whole_job_save_and_exit(shapes, tmp_path, unbroken):
    command = [*on(shapes, tmp_path, LONG), "--resume", "data.workers=1"]
    for step, number in ((9, signal.SIGINT), (21, signal.SIGTERM)):
        wait_for_step(process := start(TRAIN, *command), tmp_path, step)
        os.killpg(process.pid, number)
        errors = finish(process, 128 + number)[1]
        assert "--resume" in errors and "Traceback" not in errors
        assert read_state(max(tmp_path.glob("resume/*"))).progress.step >= step
    assert_same_run(train_here(shapes, tmp_path, resume=True), unbroken)


def test_two_ranks_follow_the_clock_of_rank_0(shapes, tmp_path):
    """A step takes 4 s on its clock, and 40 s on the other's. Ranks that disagreed would hang or fail."""
    recipe = [*TINY[:-2], "train.max_minutes=0.7", "train.log_every=1", "train.batch_size=4"]
    errors = run_ranks(2, CLOCKED, "train", *on(shapes, tmp_path, recipe))[1]
    rates = [row["lr"] for row in rows_of(tmp_path)]
    assert "fitted 10 steps" in errors
    assert len(rates) == 10 and rates[-1] < 0.1 * max(rates)


@pytest.mark.parametrize("backbone", [[], pytest.param(VIT, marks=pytest.mark.exhaustive)], ids=["resnet", "vit"])
def test_two_ranks_give_the_gradient_of_two_micro_batches(backbone, shapes, tmp_path):
    """With plain SGD at rate 1, a step's change in the weights is its gradient."""
    recipe = ["train.max_steps=1", "train.optimizer={type: sgd, lr: 1, momentum: 0, weight_decay: 0}", "device=cpu"]
    recipe += ["train.clip_norm=null", "train.batch_size=4", "train.precision=fp32", FEW_DETECTIONS, *backbone]
    run_ranks(2, TRAIN, *on(shapes, tmp_path / "two", recipe))
    detkit.train("quickstart", shapes, tmp_path / "one", [*recipe, "train.accumulate=2"])
    before = detkit.build_model("quickstart", ["triangle", "square", "circle"], backbone).state_dict()
    two, one = (read_checkpoint(tmp_path / name / "last.safetensors").tensors for name in ("two", "one"))
    for name, tensor in before.items():
        assert (two[name] - one[name]).norm() <= 1e-3 * (one[name] - tensor).norm() + 1e-6, name
        assert not torch.equal(one[name], tensor), name
    assert rows_of(tmp_path / "two")[0]["loss"] == pytest.approx(rows_of(tmp_path / "one")[0]["loss"], rel=1e-5)


def test_when_one_rank_runs_out_of_memory_both_split_their_batches(shapes, tmp_path):
    recipe = [*TINY[:-2], "train.max_steps=2", "train.batch_size=8"]
    errors = run_ranks(2, FAULTY, "train", *on(shapes, tmp_path / "split", recipe), fault="memory:1:2")[1]
    assert "going on with 2 images at a time (train.accumulate=2)" in errors
    run_ranks(2, TRAIN, *on(shapes, tmp_path / "stated", [*recipe, "train.accumulate=2"]))
    assert_same_run(tmp_path / "split", tmp_path / "stated")


def test_ap_depends_on_neither_the_processes_nor_the_batch(run):
    """The four images make two batches of three at most, so the third rank has none."""
    out = finish(start(*torchrun(3), EVAL, "--checkpoint", run.checkpoint, "--json", "inference.batch_size=3"))[0]
    for kind, figures in by_kind(json.loads(out)).items():
        assert figures["AP"] == pytest.approx(run.metrics[kind]["AP"], abs=0.05) and figures["AP"] > 1
        assert figures["per_class"]["circle"]["detections"] == run.metrics[kind]["per_class"]["circle"]["detections"]


def test_two_nodes_train_and_their_weights_score_alike_alone(pair):
    assert [row["step"] for row in rows_of(pair)] == list(range(1, 9))
    assert detkit.evaluate(pair / "best.safetensors") == json.loads((pair / "metrics.json").read_text())


@pytest.mark.exhaustive
def test_torchrun_restarts_into_its_own_run_and_into_no_other(shapes, tmp_path, pair):
    command = [FAULTY, "train", *on(shapes, tmp_path, PAIR)]
    assert "after step 4" in finish(start(*torchrun(2, "--max-restarts=1"), *command, fault="kill:1:7"))[1]
    assert_same_run(tmp_path, pair)
    errors = finish(start(*torchrun(2, "--max-restarts=1"), *command, fault="kill:1:7"), 1)[1]
    assert errors.count("error: this would overwrite") == 2


@pytest.mark.exhaustive
def test_one_ranks_failure_stops_the_other_node_with_its_message(shapes, tmp_path):
    nodes = [start(*node, FAULTY, "train", *on(shapes, tmp_path, PAIR), fault="error:1:3") for node in two_nodes()]
    assert "rank 1 failed in step 3: the image has gone\n  where: 7.png" in finish(nodes[0], 1)[1]
    assert "error: the image has gone" in finish(nodes[1], 1)[1]


@pytest.mark.exhaustive
def test_one_ranks_lost_image_makes_all_save_and_stop(shapes, tmp_path, pair):
    command = ["train", *on(shapes, tmp_path, PAIR)]
    ranks = start_ranks(2, FAULTY, *command, fault="load:1:7")
    main_errors, other_errors = (finish(rank, 1)[1] for rank in ranks)
    assert "rank 1 cannot load step 7: the image has gone\n  where: 7.png" in main_errors
    assert "saved after step 6" in main_errors and "saved after step 6" in other_errors
    assert "resuming" in run_ranks(2, TRAIN, *command[1:], "--resume")[1]
    assert_same_run(tmp_path, pair)


def test_a_rank_without_objects_and_a_rank_with_nan_keep_in_step(shapes, tmp_path):
    document = json.loads((shapes / "train.json").read_text())
    document["annotations"] = [row for row in document["annotations"] if row["image_id"] == 1]
    (tmp_path / "train.json").write_text(json.dumps(document))
    settings = [*PAIR, f"data.images={shapes / 'images'}", "data.images_without_labels=background"]
    command = on(tmp_path / "train.json", tmp_path / "run", settings)
    errors = run_ranks(2, FAULTY, "train", *command, fault="nan:1:1")[1]
    assert [row["skipped"] for row in rows_of(tmp_path / "run")] == [1] + [0] * 7
    assert "skipped step 1, on " in errors and "loss_class was not finite" in errors


def test_synchronised_norm_equals_plain_norm_on_the_whole_batch():
    run_ranks(2, ROOT / "tests/engine/sync_norm_parity.py")
