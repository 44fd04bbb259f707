"""Write a replication package. It has no weights, key, address or path, and posts only on request."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import tomli_w

from stancelab.cache import Cache
from stancelab.cache.archive import export_cache
from stancelab.cache.store import KeyValueStore
from stancelab.cache.temporary import open_temporary_cache
from stancelab.commands.study.bundle_manifest import (
    MANIFEST_FILE,
    REPLIES_FILE,
    STUDY_FILE,
    BundleManifest,
    ExpectedSystem,
)
from stancelab.commands.study.experiment_file import DataSection, Experiment, PathKind
from stancelab.data import Posts
from stancelab.fusion.hub import is_local_path
from stancelab.llm.engine import create_engine
from stancelab.llm.identities import IdentityDigests, resolve_identity_digests
from stancelab.llm.settings import LLM
from stancelab.runs.run import Run
from stancelab.utils.errors import InputError
from stancelab.utils.files import check_writable

POSTS_FILE = "data/posts.parquet"
STUDY_HEADER = """\
# A stancelab replication package. To rerun it with no LLM and compare the scores with those in bundle.json:
#   stancelab run DIRECTORY_OF_THIS_FILE{data_option}
"""


class _RecordingStore(KeyValueStore):
    def __init__(self, directory: Path, keys: set[str]) -> None:
        super().__init__(directory)
        self._keys = keys

    def get_many(self, keys: Iterable[str]) -> list[bytes | None]:
        self._keys.update(keys := list(keys))
        return super().get_many(keys)


class RecordingCache(Cache):
    """A cache that remembers which replies were looked up, so that a bundle contains no reply of another study."""

    @cached_property
    def requested_keys(self) -> set[str]:
        return set()

    @cached_property
    def replies(self) -> KeyValueStore:
        return _RecordingStore(self.directory / "replies", self.requested_keys)


def check_bundle_directory(directory: Path) -> None:
    """Raise an `InputError` unless `directory` is new or empty, and can be written."""
    check_writable(directory / MANIFEST_FILE)
    if any(directory.glob("*")):
        raise InputError(f"--bundle {directory} is not empty. Name a new or empty directory.")


def write_bundle(
    output_directory: Path,
    experiment: Experiment,
    posts: Posts,
    cache: RecordingCache,
    runs: Sequence[Run],
    *,
    includes_posts: bool,
) -> None:
    """Pack an `experiment` that has saved `runs` from `posts` and `cache`. The directory appears only when complete."""
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    llms = [section.resolve_llm() for section in experiment.llm_sections]
    public_names = {llm.name: _get_public_name(llm) for llm in llms}
    study = experiment.model_copy(deep=True, update={"max_cost": None})
    for section, llm in zip(study.llm_sections, llms, strict=True):
        section.llm_settings = llm.get_reply_settings()
        section.llm = public_names[section.llm_settings.pop("name")]
    manifest = BundleManifest(
        data_fingerprint=posts.compute_fingerprint(),
        row_count=len(posts),
        llm_identities=_list_identities(llms, study, cache),
        systems=[_describe_system(run, public_names) for run in runs],
    )
    with tempfile.TemporaryDirectory(prefix=".stancelab-", dir=output_directory.parent) as temporary_directory:
        directory = Path(temporary_directory, "bundle")
        manifest.write(directory)
        _write_replies(cache, public_names, directory / REPLIES_FILE)
        _relocate_files(study, directory)
        if includes_posts:
            _write_posts(posts, directory / POSTS_FILE)
            study.data = DataSection(path=POSTS_FILE, skip_bad=study.data.skip_bad)
        header = STUDY_HEADER.format(data_option="" if includes_posts else " --data YOUR_COPY_OF_THE_TABLE")
        text = header + tomli_w.dumps(study.model_dump(exclude_defaults=True))
        (directory / STUDY_FILE).write_text(text, encoding="utf-8")
        directory.replace(output_directory)


def _get_public_name(llm: LLM) -> str:
    """Return the LLM's name, with only the last component of a local path."""
    return f"{llm.engine}:{Path(llm.model).name}" if is_local_path(llm.model) else llm.name


def _list_identities(llms: Sequence[LLM], study: Experiment, cache: Cache) -> list[IdentityDigests]:
    """Return the identity of each of `llms`, which `study` must tell apart without their addresses and paths."""
    identities = [resolve_identity_digests(create_engine(llm, cache)) for llm in llms]
    identities_by_llm: dict[LLM, str] = {}
    for section, (identity, _) in zip(study.llm_sections, identities, strict=True):
        if identities_by_llm.setdefault(section.resolve_llm(), identity) != identity:
            raise InputError(
                f"Two different models are called {section.llm}, and a bundle has no address or path to tell them "
                "apart. Serve them under different names."
            )
    return identities


def _describe_system(run: Run, public_names: dict[str, str]) -> ExpectedSystem:
    name = run.name
    for llm_name, public_name in public_names.items():
        name = name.replace(llm_name, public_name)
    return ExpectedSystem.from_run(run).model_copy(update={"name": name})


def _write_replies(cache: RecordingCache, public_names: dict[str, str], path: Path) -> None:
    """Export the replies that the study looked up. An LLM's identity is left out, since it may have an address."""
    keys = sorted(cache.requested_keys)
    with open_temporary_cache() as selection:
        with selection.replies.transaction():
            for key in keys:
                if reply := cache.replies.get_json(key):
                    name = public_names.get(reply["llm"], reply["llm"].partition(":")[0])
                    selection.replies.put_json(key, reply | {"llm": name})
        export_cache(path, selection.directory)


def _relocate_files(study: Experiment, directory: Path) -> None:
    """Make the study's paths relative to `directory`, and copy there the files that are not posts or weights."""
    sources: dict[str, str] = {}

    def relocate_file(kind: PathKind, source: str) -> str:
        if kind == "encoders" and not is_local_path(source):
            return source
        name = Path(source).name
        locations = chain([f"{kind}/{name}"], (f"{kind}/{number}/{name}" for number in count(2)))
        location = next(location for location in locations if sources.setdefault(location, source) == source)
        if kind not in ("data", "encoders"):
            (directory / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, directory / location)
        return location

    study.convert_paths(relocate_file)
    if (pattern := study.data.image_pattern) and Path(pattern).expanduser().is_absolute():
        study.data.image_pattern = f"images/{Path(pattern).name}"


def _write_posts(posts: Posts, path: Path) -> None:
    """Write the rows that the study used, with copies of their images that are named by digest."""
    if posts.has_column("image"):
        rows, locations = posts.rows, {"": ""}
        (path.parent / "images").mkdir(parents=True)
        for source, digest in rows.loc[rows["image"] != "", ["image", "image_digest"]].drop_duplicates().values:
            locations[source] = f"images/{digest}{Path(source).suffix}"
            shutil.copyfile(source, path.parent / locations[source])
        images = rows["image"].map(locations)
        posts = replace(posts, rows=rows.assign(image=images)).with_columns({"image": images})
    posts.export(path)
