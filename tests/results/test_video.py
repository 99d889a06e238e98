import json
import re
import shutil
import struct
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.cli.main import main
from detkit.files import atomic_write
from detkit.inference.video import VideoWriter, open_video
from tests.results.videos import number_of, numbered, write_video


@pytest.fixture
def clip(shapes):
    writer = cv2.VideoWriter("plain.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (160, 128))
    for path in sorted(shapes.glob("images/train_*"))[:6]:
        writer.write(cv2.imread(str(path)))
    writer.release()
    return Path("plain.avi").rename("día %03d.AVI")


def predict(run, *arguments):
    status = main(["predict", "--checkpoint", str(run.checkpoint), "--out", "out", "--threshold", "0.1", *arguments])
    return status, json.loads(Path("out/predictions.json").read_text())


def frames_of(path):
    with open_video(Path(path)) as video:
        return video.rate, dict(video.frames())


def test_each_frame_gives_what_it_gives_as_an_image(run, clip, shapes):
    image = shapes / "images/train_0001.png"
    shutil.copy(image, "still.png")
    status, rows = predict(run, str(clip), "still.png", "--coco", "--csv", "inference.batch_size=4")
    assert status == 0 and "frame" not in rows[0] and rows[0]["image_id"] == 1

    _, frames = frames_of(clip)
    assert np.abs(frames[0] - np.asarray(Image.open(image), int)).mean() < 10
    for number, found in enumerate(detkit.load(run.checkpoint)(list(frames.values()), 0.1)):
        own = [row for row in rows if row.get("frame") == number]
        assert [row["score"] for row in own] == pytest.approx(found.scores.tolist(), abs=1e-4)
        assert {(row["image_id"], row["file_name"]) for row in own} == {(number + 2, clip.name)}

    rate, overlays = frames_of(f"out/overlays/{clip.stem}.mp4")
    assert rate == 12 and [pixels.shape for pixels in overlays.values()] == [(128, 160, 3)] * 6
    assert detkit.check("out")["images"] == 7
    assert Path("out/predictions.csv").read_text("utf-8-sig").startswith('"file_name","frame","class"')
    assert predict(run, str(clip), "still.png", "--coco")[0] == 0


def test_a_damaged_frame_or_video_loses_no_other(run, clip, capsys):
    content = bytearray(clip.read_bytes())
    starts = [match.start() for match in re.finditer(b"\xff\xd8\xff", content)]
    content[starts[2] : starts[3] - 16] = bytes(starts[3] - 16 - starts[2])
    clip.write_bytes(content)
    Path("empty.mp4").touch()

    status, rows = predict(run, "empty.mp4", str(clip))
    assert status == 1 and {row["frame"] for row in rows} == {0, 1, 3, 4, 5}
    assert len(frames_of(f"out/overlays/{clip.stem}.mp4")[1]) == 6
    errors = capsys.readouterr().err
    assert "damaged: 2" in errors and "not a video" in errors and "2 of 2 files" in errors


def test_a_video_of_12_bits_gets_the_model_s_levels(run, shapes, capsys):
    gray = np.asarray(Image.open(shapes / "images/train_0001.png").convert("L"))
    Image.fromarray(gray).save("still.png")
    with av.open("deep.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, height=128, width=160, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(gray * np.uint16(16), "gray16le")) + stream.encode(None))

    assert predict(run, "deep.mkv", "still.png")[0] == 1 and "white_level=4095" in capsys.readouterr().err
    status, rows = predict(run, "deep.mkv", "still.png", "model.input.white_level=4080")
    still, frame = ([row["bbox"] for row in rows if row.get("frame") == frame] for frame in (None, 0))
    assert status == 0 and still and frame == still


def numbers_in(path):
    """What each frame shows, by the number that it is given; and the numbers that are named as damaged."""
    with open_video(path) as video:
        shown = {number: number_of(pixels) for number, pixels in video.frames()}
    return shown, {number for gap in video.damaged for number in gap}


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi", "a.ts"])
@pytest.mark.parametrize("sound", [False, True])
def test_b_frames_a_variable_rate_and_a_late_start_are_no_damage(name, sound, caplog):
    ticks = 50 + np.cumsum(np.random.default_rng(1).choice([1, 1, 2, 9], 40))
    path = write_video(Path(name), [numbered(number) for number in range(40)], ticks=ticks, sound=sound)
    assert numbers_in(path) == ({number: number for number in range(40)}, set()) and not caplog.text


@pytest.mark.parametrize("name, codec", [("a.flv", "flv"), ("a.wmv", "wmv2"), ("a.mkv", "libx264")])
@pytest.mark.parametrize("count", [1, 5])
def test_a_short_video_whose_frames_state_no_length_is_whole(name, codec, count):
    shown, named = numbers_in(write_video(Path(name), [numbered(number) for number in range(count)], codec))
    assert list(shown) == list(range(count)) and not named


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
@pytest.mark.parametrize("codec", ["mjpeg", "mpeg4", "libx264"])
def test_the_frames_after_damage_keep_their_numbers_and_the_others_are_named(name, codec):
    path = write_video(Path(name), [numbered(number) for number in range(100)], codec)
    content = path.read_bytes()
    start, length = len(content) * 3 // 5, len(content) // 20
    for damaged in (content[:start] + bytes(length) + content[start + length :], content[:start]):
        path.write_bytes(damaged)
        shown, named = numbers_in(path)
        assert 0 < len(named) < 90 and shown.keys() | named == set(range(100))
        # A decoder may not notice that the frame at the edge of the damage is spoilt.
        assert {number for number in shown if shown[number] != number} <= named | {min(named) - 1, max(named) + 1}


@pytest.mark.parametrize("turns, matrix", [(-1, (0, 1, -1, 0)), (2, (-1, 0, 0, -1)), (1, (0, -1, 1, 0))])
def test_a_phone_s_video_is_set_upright(turns, matrix):
    def packed(a, b, c, d):
        return struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16)

    path = write_video(Path("a.mp4"), [numbered(5)])
    stored = frames_of(path)[1][0]
    start, header, rest = path.read_bytes().rpartition(b"tkhd")
    path.write_bytes(start + header + rest.replace(packed(1, 0, 0, 1), packed(*matrix), 1))
    assert np.array_equal(frames_of(path)[1][0], np.rot90(stored, turns))


def test_a_playlist_with_a_video_s_name_opens_no_other_file():
    write_video(Path("other.mp4"), [numbered(0)])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(detkit.DetkitError, match="not a video"):
        frames_of("list.mp4")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_an_overlay_of_an_odd_size_plays_in_a_browser_in_its_colours():
    from playwright.sync_api import sync_playwright

    path, colour = Path("overlay.mp4").absolute(), (200, 60, 30)
    with closing(VideoWriter(path, Fraction(25), atomic_write)) as writer:
        for number in (0, 1, 9):
            writer.add(number, np.full((75, 101, 3), colour, np.uint8))

    play = """async bytes => {
        const video = document.createElement("video");
        video.muted = true;
        video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)]));
        await video.play();
        await new Promise(ended => video.onended = ended);
        const canvas = document.createElement("canvas").getContext("2d");
        canvas.drawImage(video, 0, 0);
        return [video.videoHeight, video.videoWidth, video.duration, ...canvas.getImageData(9, 9, 1, 1).data];
    }"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        seen = browser.new_page().evaluate(play, list(path.read_bytes()))
    assert seen[:3] == [76, 102, pytest.approx(0.4)] and seen[3:6] == pytest.approx(colour, abs=5)
