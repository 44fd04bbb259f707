import base64
import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from stancelab.data import digest_index, images


def load_llm_image(path, max_size=1024):
    return Image.open(io.BytesIO(base64.b64decode(images.load_data_url(path, max_size).partition(",")[2])))


@pytest.mark.parametrize(
    ("image", "options", "expected_color"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), {"format": "PNG"}, (255, 255, 255)),
        (Image.new("P", (8, 8), 0), {"format": "PNG", "transparency": 0}, (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"format": "JPEG"}, (255, 0, 0)),
        (Image.fromarray(np.full((8, 8), 0x8000, np.uint16)), {"format": "PNG"}, (128, 128, 128)),
        (Image.new("RGB", (8, 8), "blue"), {"format": "WEBP", "lossless": True}, (0, 0, 255)),
        (
            Image.new("RGB", (8, 8), "red"),
            {"format": "GIF", "save_all": True, "append_images": [Image.new("RGB", (8, 8))]},
            (255, 0, 0),
        ),
    ],
)
def test_llms_and_encoders_get_the_image_as_it_is_displayed(image, options, expected_color):
    image.save("wrong.jpg", **options)
    for decoded in (images.load_image("wrong.jpg"), load_llm_image("wrong.jpg")):
        assert decoded.getpixel((4, 4)) == pytest.approx(expected_color, abs=3)


def test_exif_rotates_the_image_and_is_not_sent():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a camera"})
    Image.new("RGB", (40, 20)).save("a.jpg", exif=exif, comment="private")
    assert images.load_image("a.jpg").size == load_llm_image("a.jpg").size == (20, 40)
    for sent in (load_llm_image("a.jpg", max_size) for max_size in (40, 20, 14)):
        assert (sent.height, dict(sent.getexif()), sent.info.get("comment")) == (2 * sent.width, {}, None)


def test_a_comment_is_not_sent():
    Image.new("RGB", (40, 20)).save("a.jpg", comment="private")
    assert "comment" not in load_llm_image("a.jpg").info


def test_each_error_names_its_cause(tmp_path, monkeypatch):
    Image.effect_noise((200, 200), 60).save("valid.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:3000])
    (tmp_path / "words.jpg").write_text("hello")
    Image.new("1", (300, 300)).save("huge.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 50_000)
    causes = {
        "truncated.jpg": "truncated",
        "words.jpg": "not a JPEG",
        "none.jpg": "no such file",
        "http://localhost/a.jpg": "URL",
        "huge.png": "limit",
    }
    errors = images.find_image_errors(["valid.jpg", *causes])
    assert errors.keys() == causes.keys()
    assert all(causes[path] in errors[path] for path in causes)


def test_high_bit_depth_and_narrow_images():
    Image.fromarray(np.full((4, 4), 0.5, np.float32)).save("float.tif")
    Image.fromarray(np.array([[7, 32768]], np.uint16)).save("clear.png", transparency=7)
    Image.new("RGB", (3000, 1)).save("thin.png")
    assert images.load_image("float.tif").getpixel((0, 0)) == (127, 127, 127)
    assert np.asarray(images.load_image("clear.png"))[0, :, 0].tolist() == [255, 128]
    assert images.load_image("thin.png").size == (1024, 1)


def test_a_quick_check_still_finds_a_truncated_image(tmp_path):
    for name in ("valid.jpg", "valid.png"):
        Image.effect_noise((200, 200), 60).save(name)
        (tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:3000])
    (tmp_path / "padded.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes() + b"a video")
    errors = images.find_image_errors(map(str, tmp_path.iterdir()), skip_complete_jpegs=True)
    assert errors.keys() == {str(tmp_path / "cut-valid.jpg"), str(tmp_path / "cut-valid.png")}


@pytest.mark.parametrize(("size", "suffix"), [((700, 300), "jpg"), ((201, 603), "jpg"), ((450, 300), "png")])
def test_a_server_gets_the_same_downscaled_image_as_a_local_model(size, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path := f"a.{suffix}")
    sent, expected = load_llm_image(path, 150), images.load_image(path, 150)
    assert sent.size == expected.size
    assert np.abs(np.asarray(sent, int) - np.asarray(expected)).mean() < 6


def test_a_rerun_reads_only_edited_images_even_if_their_size_and_time_are_restored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(digest_index, "MIN_PATH_COUNT", 2)
    read_paths = []
    monkeypatch.setattr(images, "compute_file_digest", lambda path: read_paths.append(path) or Path(path).read_text())
    for name in "ab":
        Path(name).write_text(f"old {name}")

    def read_digests():
        read_paths.clear()
        return list(images.compute_image_digests(["a", "b", "missing"]).values()), read_paths

    assert read_digests() == read_digests() == (["old a", "old b", "unreadable"], ["a", "b"])  # They are too new.
    monkeypatch.setattr(digest_index, "MIN_AGE_SECONDS", 0)
    read_digests()
    assert read_digests() == (["old a", "old b", "unreadable"], [])
    status = Path("b").stat()
    while Path("b").stat().st_ctime_ns == status.st_ctime_ns:
        Path("b").write_text("new b")
        os.utime("b", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read_digests() == (["old a", "new b", "unreadable"], ["b"])
    next(Path("user").rglob("*.json")).write_text("damaged")
    assert read_digests() == (["old a", "new b", "unreadable"], ["a", "b"])
