"""Train units on a Ray cluster. A worker trains one unit, and the driver writes its files."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stancelab.commands.training.fitting import Unit, train_unit
from stancelab.commands.training.job import TrainingJob
from stancelab.commands.training.plan import Fold, Splits
from stancelab.distributed import cluster
from stancelab.distributed.cluster import ray
from stancelab.fusion.resources import SharedResources
from stancelab.runs.record import UNIT_RESULT_FILE
from stancelab.utils.errors import InputError
from stancelab.utils.files import write_atomically
from stancelab.utils.progress import track_progress
from stancelab.utils.version import __version__

logger = logging.getLogger(__name__)


def train_on_cluster(jobs: Iterable[TrainingJob], address: str, require_weights: bool) -> None:
    """Train the missing units of `jobs` on the cluster at `address`, so that `fit` and `run` find them finished."""
    units = {
        unit.directory.name: (job, unit)
        for job in sorted(jobs, key=lambda job: job.saves_weights)  # A shared unit keeps its weights if any job does.
        for unit in job.list_missing_units(require_weights and job.saves_weights)
    }
    if not units:
        return
    image_paths: dict[str, str] = {}
    for job in {job for job, _ in units.values()}:
        image_paths |= dict(zip(job.plan.posts.rows["image_digest"], job.plan.posts.rows["image"], strict=True))
    with cluster.connect_to_cluster(address), track_progress("Training on the cluster", len(units)) as advance:
        image_server = cluster.start_driver_actor(cluster.ImageServer, image_paths)
        resource_options, worker_count = cluster.plan_workers()
        logger.info(f"Training {len(units)} model(s) on the Ray cluster, {worker_count} at a time.")
        task = ray.remote(_train_on_worker).options(max_retries=cluster.MAX_RETRIES, **resource_options)
        directories = {task.remote(unit, __version__, image_server): unit.directory for _, unit in units.values()}
        errors = []
        while directories:
            (reference,), _ = ray.wait(list(directories))
            directory = directories.pop(reference)
            try:
                _write_files(ray.get(reference), directory)
            except ray.exceptions.RayError as error:
                logger.warning(f"Training a model of {directory.parent.name} failed. Waiting for the other models.")
                errors.append(error)
            else:
                advance(1)
        if errors:
            raise errors[0]


def _train_on_worker(unit: Unit, driver_version: str, image_server: Any) -> dict[str, bytes]:
    """Train `unit` in a temporary directory, and return the content of its files by name."""
    spec, encoder_digests = unit.spec, unit.encoder_digests
    with cluster.open_worker_cache(driver_version) as cache:
        for role, digest in spec.compute_encoder_digests("image_encoder" in encoder_digests, cache).items():
            if digest != encoder_digests[role]:
                raise InputError(f"A worker's {role} is {digest}, but the driver's is {encoder_digests[role]}.")
        fold = _fetch_fold_images(unit.fold, image_server, cache.directory) if spec.reads_image else unit.fold
        unit = unit._replace(fold=fold, directory=cache.directory / "unit")
        train_unit(unit, SharedResources(cache)).save()
        return {file.name: file.read_bytes() for file in unit.directory.iterdir()}


def _fetch_fold_images(fold: Fold, image_server: Any, directory: Path) -> Fold:
    """Copy the images of `fold` into `directory`, and return the fold with the paths of the copies."""
    splits = fold.select_splits()
    digests = {digest for posts in splits for digest in posts.rows["image_digest"] if digest}
    paths = cluster.fetch_images(image_server, digests, directory) | {"": ""}
    copies = (replace(posts, rows=posts.rows.assign(image=posts.rows["image_digest"].map(paths))) for posts in splits)
    return replace(fold, splits=Splits(*copies))


def _write_files(files: dict[str, bytes], directory: Path) -> None:
    (directory / UNIT_RESULT_FILE).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: name == UNIT_RESULT_FILE):
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(files[name])
