import gzip
import pickle
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from stancelab import InputError, StancelabError, generate
from stancelab.cache import Cache, export_cache, import_cache, prune, stats, verify


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def execute_sql(statement, *parameters):
    with closing(sqlite3.connect("cache/replies/cache.db")) as database, database:
        database.execute(statement, parameters)


def test_put_many_is_atomic_and_get_many_keeps_order():
    with Cache("cache") as cache:
        cache.features.put_many({"a": b"1", "b": b""})
        with pytest.raises(TypeError):
            cache.features.put_many({"c": b"3", "d": "not bytes"})
        assert cache.features.get_many(["b", "c", "a"]) == [b"", None, b"1"]


def test_a_stored_pickle_is_reported_and_never_loaded(posts_file, server_options):
    generate(posts_file, **server_options)
    payload = pickle.dumps(CreatesFileWhenUnpickled())
    execute_sql("UPDATE Cache SET mode = 4, value = ?, filename = '../../posts.csv' WHERE rowid = 1", payload)
    execute_sql("UPDATE Cache SET value = substr(value, 1, 30) WHERE rowid = 2")
    with pytest.raises(StancelabError, match="prune --damaged"):
        generate(posts_file, **server_options)
    assert len(verify()["damaged"]) == 2
    assert prune(damaged=True)["replies"] == 2
    assert generate(posts_file, **server_options).generated == 2
    assert not Path("unpickled").exists()


def test_prune_removes_replies_only_if_llm_is_set(posts_file, server_options):
    generate(posts_file, **server_options)
    with Cache("cache") as cache:
        cache.features.put("f", b"1234")
    assert prune() == {"replies": 0, "notes": 0, "features": 1}
    with pytest.raises(InputError, match=r"Unknown LLM 'm'.*Known: vllm:m"):
        prune(llm="m")
    assert stats()["llms"] == {"vllm:m": {"replies": 12, "cut_off": 0, "prompt_tokens": 1200, "completion_tokens": 120}}
    assert prune(llm="vllm:m")["replies"] == 12


def test_an_imported_cache_reruns_a_study_without_the_llm(posts_file, server_options, server):
    server.script = lambda body: f"Reply {len(server.bodies)}. Stance: favor"
    expected = generate(posts_file, **server_options).table
    server.__exit__()
    assert export_cache("paper.jsonl.gz") == {"exported": 12}
    assert import_cache("paper.jsonl.gz", "imported") == {"imported": 12, "kept": 0}
    assert import_cache("paper.jsonl.gz", "imported") == {"imported": 0, "kept": 12}
    assert generate(posts_file, cache="imported", **server_options).table.equals(expected)
    assert b"post number" not in gzip.decompress(Path("paper.jsonl.gz").read_bytes())


def test_an_import_replaces_an_identity_that_has_no_replies(posts_file, server_options, server):
    generate(posts_file, **server_options)
    server.__exit__()
    export_cache("paper.gz")
    with Cache("cache") as cache, Cache("pruned") as pruned_cache:
        for key, _ in cache.metadata.items():
            pruned_cache.metadata.put_json(key, {"root": "other weights"})
    import_cache("paper.gz", "pruned")
    assert generate(posts_file, cache="pruned", **server_options).cached == 12


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-20], lambda data: gzip.compress(gzip.decompress(data).replace(b'"text"', b'"txt"'))]
)
def test_a_corrupt_export_imports_nothing(posts_file, server_options, corrupt):
    generate(posts_file, **server_options)
    export_cache(path := Path("paper.gz"))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="not a complete export"):
        import_cache(path, "imported")
    assert not Path("imported").exists()


def test_a_newer_format_is_rejected():
    Cache("cache")
    Path("cache/format.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        stats()
