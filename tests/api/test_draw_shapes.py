import pytest

import detkit
from detkit.api.draw_shapes import draw_shapes


def test_it_draws_a_clean_dataset_and_replaces_its_own(tmp_path):
    first = (draw_shapes(tmp_path, train=9, val=6) / "images/train_0001.png").read_bytes()
    assert draw_shapes(str(tmp_path), train=8, val=5) == tmp_path
    assert len(list((tmp_path / "images").iterdir())) == 13
    assert (tmp_path / "images/train_0001.png").read_bytes() == first

    summary = detkit.check(tmp_path, config="quickstart")
    assert [split["images"] for split in summary["splits"].values()] == [8, 5] and not summary["findings"]


def test_another_seed_shares_no_image(tmp_path):
    folders = [draw_shapes(tmp_path / str(seed), train=2, val=2, seed=seed) for seed in (0, 1)]
    assert len({path.read_bytes() for folder in folders for path in folder.glob("images/*")}) == 8


@pytest.mark.parametrize("name", ["val.json", "images/train_0002.png"])
def test_it_writes_nothing_if_a_users_file_is_in_the_way(name, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(detkit.DetkitError, match="choose another folder"):
        draw_shapes(tmp_path, train=2, val=1)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize("count", [0, -1, 2.5, "3"])
def test_it_refuses_a_bad_number_of_images(count, tmp_path):
    with pytest.raises(detkit.DetkitError, match="`val` is"):
        draw_shapes(tmp_path, val=count)
    assert not list(tmp_path.iterdir())
