import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import detkit
from detkit.cli.main import main
from detkit.weights.file import read_checkpoint, write_checkpoint
from tests.engine.recipes import FEW_DETECTIONS, TINY


def test_a_real_gap_is_told_from_none(run, shapes, capsys):
    weights = read_checkpoint(run.checkpoint)
    blind = {name: 0 * tensor for name, tensor in weights.tensors.items() if name.startswith("box_head")}
    write_checkpoint(replace(weights, tensors=weights.tensors | blind), Path("blind.safetensors"))
    shutil.copy(run.checkpoint, "same.safetensors")
    names = ["blind.safetensors", str(run.folder), "same.safetensors"]
    assert main(["compare", *names, "--data", str(shapes / "train.json"), "--json"]) == 0

    comparison = json.loads(capsys.readouterr().out)
    best, same, blind = comparison["runs"]
    assert [best["name"], same["name"], blind["name"]] == [*names[1:], names[0]] and comparison["images"] == 8
    assert same["against_best"]["segm"] == {"difference": 0, "low": 0, "high": 0, "is_significant": False}
    assert blind["against_best"]["segm"]["is_significant"] and blind["against_best"]["segm"]["high"] < 0
    assert (best["steps"], same["steps"], comparison["settings"]) == (60, None, {})


def test_runs_on_other_data_are_ranked_only_on_shared_data(run, shapes, tmp_path, capsys):
    shutil.copytree(shapes, "other")
    document = json.loads((shapes / "val.json").read_text())
    Path("other/val.json").write_text(json.dumps(document | {"annotations": document["annotations"][1:]}))
    detkit.train("quickstart", "other", "short", [FEW_DETECTIONS, "train.max_steps=2", "model.mask_head=null"])

    with pytest.raises(detkit.DetkitError, match=r"(?s)evaluated on different data.*--data"):
        detkit.compare(["short", run.folder])
    with pytest.raises(detkit.DetkitError, match=r"(?s)only the config.yaml.*--data"):
        detkit.compare([shutil.copy("short/best.safetensors", "."), shutil.copy(run.checkpoint, tmp_path)])

    assert main(["compare", "short", str(run.folder), "--data", str(shapes)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"train.max_steps 60 2", "model.mask_head set null"} <= set(lines)
    assert lines[1].startswith(f"box AP {run.metrics['bbox']['AP']:.1f} (") and "mask AP" not in "".join(lines)
    assert any(line.startswith("box AP of circle") for line in lines)


def test_what_is_no_run_is_named(run, tmp_path):
    with pytest.raises(detkit.DetkitError, match=r"has no best\.safetensors"):
        detkit.compare([run.folder, tmp_path])


def objects(metrics):
    return sum(row["objects"] for row in metrics["bbox"]["per_class"].values())


def test_eval_scores_the_split_that_is_named(run, shapes):
    shutil.copytree(shapes, "data")
    counts = {name: len(json.loads((shapes / f"{name}.json").read_text())["annotations"]) for name in ("train", "val")}
    assert objects(detkit.evaluate(run.checkpoint, split="Training")) == counts["train"]
    for data, split, message in [
        ("data", "test", r"(?s)no test split.*train, val"),
        ("data/val.json", "test", "scored whole"),
        ("data", "tset", "did you mean 'test'"),
    ]:
        with pytest.raises(detkit.DetkitError, match=message):
            detkit.evaluate(run.checkpoint, data, split=split)

    Path("data/val.json").rename("data/test.json")
    assert detkit.evaluate(run.checkpoint, "data", split="test") == run.metrics
    held_out = detkit.train("quickstart", "data", "run", [*TINY, "train.max_steps=1"])
    scores = {split: objects(detkit.evaluate(held_out.checkpoint, split=split)) for split in ("train", "val", "test")}
    assert scores["val"] == objects(held_out.metrics) == counts["train"] - scores["train"]
    assert scores["test"] == counts["val"]
