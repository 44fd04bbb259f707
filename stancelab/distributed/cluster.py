"""Connect to a Ray cluster, and serve images to its workers. Importing this module imports Ray."""

import logging
import os
import socket
import sys
from collections.abc import Generator, Mapping
from contextlib import contextmanager, redirect_stdout
from itertools import batched
from pathlib import Path
from typing import Any

from stancelab.cache import Cache
from stancelab.cache.temporary import open_temporary_cache
from stancelab.utils.errors import InputError, StancelabError, describe_missing_extra
from stancelab.utils.version import __version__

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise InputError(f"--ray requires Ray. {describe_missing_extra('ray')}") from None

MAX_RETRIES = 3
MAX_CPUS_PER_WORKER = 4
IMAGE_BATCH_SIZE = 64
CONNECT_TIMEOUT_SECONDS = 10


def _check_reachable(address: str) -> None:
    """Fail at once if `address` accepts no connection. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise InputError(f"--ray takes the HOST:PORT that `ray start --head` printed, or auto; got {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise StancelabError(f"Cannot reach the Ray cluster at {address}: {error}") from None


@contextmanager
def connect_to_cluster(address: str) -> Generator[None]:
    """Connect to `address` for the duration of the block. An existing connection is reused and left open."""
    owns_connection = not ray.is_initialized()
    try:
        if owns_connection:
            if address != "auto":
                _check_reachable(address)
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        with redirect_stdout(sys.stderr):  # Ray prints its notices to stdout.
            yield
    except (ray.exceptions.RayError, ConnectionError) as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, StancelabError):
            raise cause from None
        raise StancelabError(f"The Ray cluster failed: {' '.join(str(cause).split())[-500:]}") from None
    finally:
        if owns_connection:
            ray.shutdown()


def plan_workers(gpu_count: int = 1) -> tuple[dict[str, float], int]:
    """Return the resource options of one worker, and how many workers the cluster can run concurrently.

    A worker gets `gpu_count` GPUs if the cluster has any, and otherwise up to `MAX_CPUS_PER_WORKER` CPUs.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resource = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    capacities = [node[resource] for node in nodes if node.get(resource)]
    quantity = gpu_count if resource == "GPU" else min([MAX_CPUS_PER_WORKER, *capacities])
    if not (worker_count := int(sum(capacity // quantity for capacity in capacities))):
        raise InputError(f"No node of the Ray cluster has {quantity:g} {resource}(s).")
    return {f"num_{resource.lower()}s": quantity}, worker_count


def start_driver_actor(actor_class: type, *arguments: Any) -> Any:
    """Start an actor on the driver's node, which has the user's files, and return its handle."""
    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(actor_class).options(num_cpus=0, scheduling_strategy=strategy).remote(*arguments)


class ImageServer:
    """An actor that serves image files by digest. `paths` maps each digest to a path on the driver's node."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self.paths = paths

    def read_images(self, digests: list[str]) -> list[bytes]:
        return [Path(self.paths[digest]).read_bytes() for digest in digests]


def fetch_images(image_server: Any, digests: set[str], directory: Path) -> dict[str, str]:
    """Copy images from an `ImageServer` into a worker's `directory`, and return the path of each digest."""
    for batch in batched(sorted(digests), IMAGE_BATCH_SIZE):  # noqa: B911
        for digest, content in zip(batch, ray.get(image_server.read_images.remote(list(batch))), strict=True):
            (directory / digest).write_bytes(content)
    return {digest: str(directory / digest) for digest in digests}


@contextmanager
def open_worker_cache(driver_version: str) -> Generator[Cache]:
    """Check that this worker runs the driver's version of stancelab, and yield a temporary cache."""
    if driver_version != __version__:
        raise StancelabError(
            f"The worker {socket.gethostname()} has stancelab {__version__}, but the driver has {driver_version}."
        )
    with open_temporary_cache() as cache:
        yield cache
