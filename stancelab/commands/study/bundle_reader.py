"""Rerun a replication package from its own replies."""

from collections.abc import Sequence
from pathlib import Path

from stancelab.cache import Cache
from stancelab.cache.archive import import_cache
from stancelab.commands.study.bundle_manifest import (
    MANIFEST_FILE,
    REPLIES_FILE,
    STUDY_FILE,
    BundleManifest,
    ExpectedSystem,
    ReplicatedScore,
)
from stancelab.commands.study.experiment_file import Experiment
from stancelab.commands.study.experiment_runner import load_experiment_posts
from stancelab.data import Posts
from stancelab.llm.identities import pin_identity_digests
from stancelab.runs.run import Run
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, compute_file_digest


class Bundle:
    """A directory that `run --bundle` wrote. No LLM that it names is contacted, downloaded or started."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = BundleManifest.read(directory)
        self.experiment = Experiment.read(directory / STUDY_FILE)
        if len(self.experiment.llm_sections) != len(self.manifest.llm_identities):
            raise self._create_edit_error()

    def load_posts(self) -> Posts:
        """Load the study's table, and check that it has the posts and the labels of the original."""
        try:
            posts = load_experiment_posts(self.experiment)
        except InputError as error:
            error.add_note("If the bundle has no posts, name your copy of its table with --data.")
            raise
        if posts.compute_fingerprint() != self.manifest.data_fingerprint:
            raise InputError(
                f"The {len(posts):,} labelled rows of {posts.name} differ in their IDs, targets, texts, images or "
                f"labels from the {self.manifest.row_count:,} rows that the bundle was made from."
            )
        return posts

    def create_cache(self, user_cache: PathLike) -> Path:
        """Create a cache under `user_cache` for this bundle alone, so that no other job reads its replies."""
        replies_path = self.directory / REPLIES_FILE
        if not replies_path.is_file():
            raise InputError(f"The bundle {self.directory} is incomplete: it has no {REPLIES_FILE}.")
        directory = Path(user_cache).expanduser() / "bundles" / compute_file_digest(replies_path)[:12]
        import_cache(replies_path, directory)
        with Cache(directory) as cache:
            for section, digests in zip(self.experiment.llm_sections, self.manifest.llm_identities, strict=True):
                pin_identity_digests(cache, section.resolve_llm(), digests)
        return directory

    def compare_scores(self, runs: Sequence[Run]) -> list[ReplicatedScore]:
        """Compare the study's `runs`, in the order in which it saved them, with the bundle's expected scores."""
        if len(runs) != len(self.manifest.systems):
            raise self._create_edit_error()
        return [
            ReplicatedScore.compare_systems(expected, ExpectedSystem.from_run(run), self.experiment.metric)
            for expected, run in zip(self.manifest.systems, runs, strict=True)
        ]

    def _create_edit_error(self) -> InputError:
        path = self.directory / STUDY_FILE
        return InputError(
            f"{path} has other sections than {MANIFEST_FILE} describes. To run an edited study, name {path}."
        )
