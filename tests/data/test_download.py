import io
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from PIL import Image

from stancelab import StancelabError, load
from stancelab.data.benchmarks import multiclimate

VIDEO_DIRECTORY = Path("source/dataset/EIB")
ARCHIVE_PATH = Path("site/a.tar.gz")
DOWNLOAD_DIRECTORY = Path("home/stancelab")


def write_archive():
    with tarfile.open(ARCHIVE_PATH, "w:gz") as archive:
        archive.add("source")
        archive.addfile(tarfile.TarInfo("source/../../outside.txt"), io.BytesIO())


@pytest.fixture
def archive_server(monkeypatch):
    """Serve a MultiClimate of two posts, whose digest replaces the pinned one."""
    (VIDEO_DIRECTORY / "EIB_frames").mkdir(parents=True)
    (VIDEO_DIRECTORY / "EIB.csv").write_text("label,text\n0,A title\n2,Ice melts\n")
    for frame_number in (1, 2):
        Image.effect_noise((64, 64), 50).save(VIDEO_DIRECTORY / f"EIB_frames/EIB-00{frame_number}.jpg")
    table, _ = multiclimate.read_multiclimate(Path("source"))
    monkeypatch.setattr(multiclimate, "CONTENT_DIGEST", multiclimate.compute_content_digest(table))
    ARCHIVE_PATH.parent.mkdir()
    write_archive()
    handler = partial(SimpleHTTPRequestHandler, directory=ARCHIVE_PATH.parent.absolute())
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("STANCELAB_MULTICLIMATE_URL", f"http://127.0.0.1:{server.server_port}/{ARCHIVE_PATH.name}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(DOWNLOAD_DIRECTORY.parent.absolute()))
        yield server
        server.shutdown()


def test_the_archive_is_downloaded_once(archive_server):
    assert load("multiclimate").rows["label"].tolist() == ["neutral", "oppose"]
    shutil.rmtree(ARCHIVE_PATH.parent)
    assert load("multiclimate").compute_fingerprint() == load("multiclimate:source").compute_fingerprint()
    assert not list(Path().rglob("outside.txt"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def stop_server(server):
    server.shutdown()
    server.server_close()


def serve_login_page(server):
    ARCHIVE_PATH.write_text("<html>Sign in to this network")


def truncate_archive(server):
    truncate_file(ARCHIVE_PATH)


def change_label(server):
    (VIDEO_DIRECTORY / "EIB.csv").write_text("label,text\n0,A title\n1,Ice melts\n")
    write_archive()


def truncate_image(server):
    truncate_file(VIDEO_DIRECTORY / "EIB_frames/EIB-002.jpg")
    write_archive()


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (stop_server, "Cannot download.*refused"),
        (serve_login_page, "Cannot download"),
        (truncate_archive, "Cannot download"),
        (change_label, "expected copy"),
        (truncate_image, "expected copy"),
    ],
)
def test_a_failed_download_gives_a_hint_and_leaves_no_file(archive_server, inject_fault, message):
    inject_fault(archive_server)
    with pytest.raises(StancelabError, match=f"{message}.*as in multiclimate:DIR"):
        load("multiclimate")
    assert not list(DOWNLOAD_DIRECTORY.iterdir())


def test_the_pinned_digest_matches_the_real_benchmark(get_benchmark_directory):
    table, _ = multiclimate.read_multiclimate(get_benchmark_directory("multiclimate"))
    assert multiclimate.compute_content_digest(table) == multiclimate.CONTENT_DIGEST
    assert all(map(multiclimate.MEMBER_PATTERN.fullmatch, table["image"]))
