import shutil
from pathlib import Path

from stancelab.cache import Cache
from stancelab.cache.weights import compute_model_digest
from stancelab.utils.files import compute_digest, compute_file_digest


def test_a_directory_digest_depends_only_on_the_model_files():
    Path("model").mkdir()
    names = [f"shard-{index}.safetensors" for index in range(5)]
    for name in [*names, "README.md"]:
        Path("model", name).write_text(name)
    shutil.copytree("model", "copy")
    expected = compute_digest([(name, compute_file_digest(Path("model", name))) for name in names])
    with Cache("cache") as cache:
        assert compute_model_digest("model", cache) == compute_model_digest("copy", cache) == expected
        Path("copy", names[0]).write_text("other weights")
        assert compute_model_digest("copy", cache) != expected


def test_a_pinned_hub_id_is_its_own_digest():
    with Cache("cache") as cache:
        assert compute_model_digest("owner/model-1.5@0123abcd", cache) == "owner/model-1.5@0123abcd"
