"""Damaged, read-only and full caches."""

import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stancelab import StancelabError, generate
from stancelab.cache import Cache, export_cache, prune, stats, verify
from stancelab.cache.database import PAGE_SIZE
from stancelab.llm.messages import Reply

DATABASE_PATH = Path("cache/replies/cache.db")


def fill_cache(directory="cache", reply_count=300):
    """Store replies of which some span several pages, and return their texts by key."""
    rng = random.Random(0)
    texts = {rng.randbytes(16).hex(): rng.randbytes(rng.choice([40] * 9 + [5000])).hex() for _ in range(reply_count)}
    with Cache(directory) as cache, cache.replies.transaction():
        for index, (key, text) in enumerate(texts.items()):
            cache.replies.put_json(key, Reply(f"vllm:{index % 2}", text).to_dict())
    return texts


def overwrite_bytes(offset, content):
    with DATABASE_PATH.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def read_texts(keys):
    with Cache("cache") as cache:
        return {key: reply["text"] for key in keys if (reply := cache.replies.get_json(key))}


def test_the_command_that_the_error_names_recovers_the_other_replies(posts_file, server_options, server, run_command):
    server.script = lambda body: f"{'A long reply. ' * 60} Stance: favor"
    generate(posts_file, **server_options)
    page_offset = DATABASE_PATH.read_bytes().rindex(b"Stance: favor") // PAGE_SIZE * PAGE_SIZE
    lost_count = DATABASE_PATH.read_bytes()[page_offset : page_offset + PAGE_SIZE].count(b"Stance: favor")
    overwrite_bytes(page_offset, bytes(PAGE_SIZE))
    with pytest.raises(StancelabError) as error:
        generate(posts_file, **server_options)
    assert verify() == {"checked": 14 - lost_count, "damaged": ["replies/cache.db"]}
    assert stats()["replies"] == export_cache("replies.gz")["exported"] == 12 - lost_count
    command = shlex.split(re.search("`stancelab (.*)`", str(error.value))[1])
    assert run_command(*command, "--json")[:2] == (0, {"replies": lost_count, "notes": 0, "features": 0})
    assert run_command(*command)[1].strip() == "Removed: replies 0, notes 0, features 0."
    assert (generate(posts_file, **server_options).generated, verify()["damaged"]) == (lost_count, [])


@pytest.mark.parametrize("seed", range(12))
def test_damage_anywhere_loses_only_the_replies_that_it_touches(seed):
    texts, rng = fill_cache(), random.Random(seed)
    original = DATABASE_PATH.read_bytes()
    size = rng.choice([16, 512, PAGE_SIZE])
    page_index = seed if seed < 6 else rng.randrange(len(original) // PAGE_SIZE)  # The header and the roots are first.
    overwrite_bytes(start := page_index * PAGE_SIZE, rng.choice([bytes, rng.randbytes])(size))
    prune(damaged=True)
    recovered = read_texts(texts)
    assert recovered.items() <= texts.items()
    damaged_bytes = original[start : start + size + 200]
    for key in texts.keys() - recovered.keys():
        chunks = re.findall(".{8}", texts[key])
        assert any(chunk.encode() in damaged_bytes for chunk in chunks) or damaged_bytes[4:16].decode() in texts[key]
    assert verify()["damaged"] == []


def test_repair_keeps_commits_that_are_only_in_the_log_and_restores_no_removed_entry():
    texts = fill_cache("source")
    removed_key = list(texts)[100]
    with Cache("source") as cache:
        cache.replies.put_json("latest", {"text": "new"})
        cache.replies.remove(removed_key)
        shutil.copytree("source", "cache")  # As a killed process leaves it.
    overwrite_bytes(2 * PAGE_SIZE, bytes(2 * PAGE_SIZE))
    Path("cache/format.json").write_bytes(bytes(20))
    with pytest.raises(StancelabError, match="prune --damaged"):
        Cache("cache")
    prune(damaged=True)
    del texts[removed_key]
    assert read_texts([*texts, removed_key, "latest"]) == texts | {"latest": "new"}


def test_a_store_that_is_in_use_is_not_rebuilt():
    fill_cache()
    overwrite_bytes(10 * PAGE_SIZE, bytes(PAGE_SIZE))
    with Cache("cache") as cache:
        cache.replies.get("key")
        with pytest.raises(StancelabError, match="Another process is using"):
            prune(damaged=True)


VOLUME_SCRIPT = """
import shutil, subprocess, sys
from contextlib import suppress
from pathlib import Path
import pytest
from stancelab import generate
from stancelab.cache import Cache, CacheWriteError, export_cache, prune, stats, verify

def fill_volume():
    with suppress(OSError), open("volume/filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))

def check_reads():
    for cache in ("volume/closed", "volume/killed"):
        assert stats(cache)["replies"] == export_cache("replies.gz", cache)["exported"] == 312
        assert verify(cache)["damaged"] == []
        assert generate("posts.csv", "vllm:m", base_url=sys.argv[1], cache=cache).cached == 12
        with Cache(cache) as open_cache, pytest.raises(CacheWriteError, match="read-only, or its volume is full"):
            open_cache.replies.check_writable()

subprocess.check_call("mkdir volume; mount -t tmpfs -o size=4m tmpfs volume && cp -r closed killed volume", shell=True)
subprocess.check_call("mount -o remount,ro volume", shell=True)
check_reads()
subprocess.check_call("mount -o remount,rw volume", shell=True)
fill_volume()
check_reads()
for cache in ("volume/closed", "volume/killed"):
    fill_volume()
    assert prune(cache)["features"] == 1
    fill_volume()
    assert prune(cache, llm="vllm:0")["replies"] == 150
    assert stats(cache)["replies"] == 162
"""


def test_a_read_only_or_full_volume_can_be_read_and_a_full_one_pruned(posts_file, server_options):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "mount", "-t", "tmpfs", "tmpfs", "."]):
        pytest.skip("this needs a mount namespace, for a small volume")
    fill_cache("closed")
    with Cache("closed") as cache:
        cache.features.put("feature", b"1234")
        cache.replies.get("key")  # While this connection is open, commits stay in the write-ahead log.
        generate(posts_file, cache="closed", **server_options)
        shutil.copytree("closed", "killed", ignore=shutil.ignore_patterns("*-shm"))
    subprocess.check_call([*unshare, sys.executable, "-c", VOLUME_SCRIPT, server_options["base_url"]])
