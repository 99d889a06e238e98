import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import detkit
from detkit.cli.main import main
from detkit.drawing.captions import text_and_font
from detkit.drawing.picture import CORRECT, Mark, class_colour, css, draw
from tests.helpers import coco, liven, write_dataset

HOSTILE = ["<script>alert(1)</script>", '"><img src=http://127.0.0.1:9/x onerror=alert(2)>{{ 7 * 7 }}']


@pytest.fixture
def pages(tmp_path):
    """A model's page, a dataset's and an audit's, with hostile class and file names."""
    document = coco()
    for category, name in zip(document["categories"], HOSTILE, strict=True):
        category["name"] = name
    document["images"][0]["file_name"] = "<i>1.jpg"
    document["annotations"][0]["bbox"] = [-9, 6, 33, 30]
    write_dataset(tmp_path, document, "val.json")
    (tmp_path / "images/1.jpg").rename(tmp_path / "images/<i>1.jpg")
    rows = [
        {"image_id": 1, "category_id": 3, "score": 0.9 - n / 9, "bbox": row["bbox"]}
        for n, row in enumerate(document["annotations"])
    ]
    (tmp_path / "found.json").write_text(json.dumps(rows))
    model, data, labels = (str(tmp_path / name) for name in ("model.html", "data.html", "val.json"))
    cap = "model.box_head.max_detections=300"
    assert main(["eval", "--detections", str(tmp_path / "found.json"), "--data", labels, "--report", model, cap]) == 0
    assert main(["check", labels, "--report", data]) == 0
    weights = detkit.save(liven(detkit.build_model("quickstart", HOSTILE)), tmp_path / "model.safetensors")
    detkit.audit(weights, labels, tmp_path / "audit", overrides=["model.box_head.max_detections=3"])
    return Path(model), Path(data), tmp_path / "audit/audit.html"


def test_names_are_escaped_pictures_are_inside_and_another_cap_is_labelled(pages):
    model, data, audit = (page.read_text() for page in pages)
    assert "&lt;i&gt;1.jpg" in audit and "<i>1.jpg" not in audit
    for page in (model, data):
        assert "&lt;script&gt;" in page and "<script" not in page and "<i>1.jpg" not in page and "{{ 7 * 7 }}" in page
        assert 'src="data:image/jpeg' in page
    assert "Box AP (cap 300)" in model and "box_overhang" in data


def test_train_and_eval_write_the_report(run):
    assert main(["eval", "--checkpoint", str(run.checkpoint)]) == 0
    for page in (run.folder / "report.html", Path("runs/eval/report.html")):
        text = page.read_text()
        assert all(
            part in text for part in ("Validation AP", "Precision by recall", "Confusion matrix", "Worst images")
        )
        assert f"<b>{run.metrics['segm']['AP']:.1f}</b>" in text and "(cap " not in text
        assert f"95%: {run.metrics['segm']['AP_low']:.1f} to" in text and "What costs the most mask AP" in text
        assert f"<b>{detkit.load(run.checkpoint).threshold:.2f}</b>" in text


def test_a_class_has_the_models_colour_whatever_the_labels_order(run, shapes, tmp_path):
    document = json.loads((shapes / "val.json").read_text())
    (tmp_path / "val.json").write_text(json.dumps(document | {"categories": document["categories"][::-1]}))
    detkit.evaluate(run.checkpoint, tmp_path / "val.json", overrides=[f"data.images={shapes}/images"], report="r.html")
    swatches = set(re.findall(r'background: (#\w+)"></i>(triangle|circle)', Path("r.html").read_text()))
    assert swatches == {(css(class_colour(0)), "triangle"), (css(class_colour(2)), "circle")}


def test_a_report_replaces_only_a_report(run, tmp_path):
    (mine := tmp_path / "index.html").write_text("mine")
    with pytest.raises(detkit.DetkitError, match="would overwrite"):
        detkit.evaluate(run.checkpoint, report=mine)
    assert (
        main(["check", str(write_dataset(tmp_path)), "--report", shutil.copy(run.folder / "report.html", "r.html")])
        == 0
    )


def test_names_in_any_script_draw_as_themselves_or_as_code_points(caplog):
    assert text_and_font("кошка γάτα", 13)[0] == "кошка γάτα"
    assert text_and_font("\U0010fffd", 13)[0] == r"\U0010fffd" and "no installed font" in caplog.text
    pictures = [draw(np.zeros((60, 200, 3), np.uint8), [Mark((5, 30, 50, 55), name, CORRECT)]) for name in "猫犬"]
    assert not np.array_equal(*pictures)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_nothing_runs_fails_or_is_fetched(pages, run):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        for path in (*pages, run.folder / "report.html"):
            page, events = browser.new_page(viewport={"width": 420, "height": 800}), []
            for kind in ("console", "pageerror", "dialog", "request"):
                page.on(kind, lambda event, events=events: events.append(getattr(event, "url", event)))
            page.goto(path.as_uri())
            assert [event for event in events if not str(event).startswith("data:")] == [path.as_uri()]
            assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
            assert page.evaluate("document.scripts.length === 0 && document.body.scrollWidth <= innerWidth")
            assert path not in pages[:2] or all(name in page.inner_text("body") for name in HOSTILE)


def test_the_report_names_the_caps_that_cost_objects(run, shapes):
    caps = ["model.box_head.max_detections=1", "model.rpn.test_proposals.per_image=5"]
    detkit.evaluate(run.checkpoint, shapes, overrides=caps, report="capped.html")
    assert "too crowded for model.box_head.max_detections and model.rpn" in Path("capped.html").read_text()
    assert "too crowded" not in run.checkpoint.with_name("report.html").read_text()


def test_the_report_names_the_images_that_were_not_scored(run, shapes):
    detkit.evaluate(run.checkpoint, overrides=[f"data.val=[{shapes}/val.json,{shapes}/train.json]"], report="part.html")
    assert re.search(r"Left out of scoring</dt><dd>8 images, .*train_000", Path("part.html").read_text())
