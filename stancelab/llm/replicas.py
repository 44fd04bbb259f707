"""Distribute requests over replicas of an engine with Ray Data. Each reply returns to the driver as it completes."""

import logging
import tempfile
import threading
from collections import Counter
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from stancelab.distributed import cluster
from stancelab.distributed.cluster import ray
from stancelab.llm.engine import Responder, create_engine
from stancelab.llm.job import Job
from stancelab.llm.messages import Reply, Request
from stancelab.llm.settings import LLM, RaySettings
from stancelab.utils.errors import EngineError, StancelabError
from stancelab.utils.files import compute_digest
from stancelab.utils.version import __version__

logger = logging.getLogger(__name__)

MAX_BLOCK_SIZE = 1024
BLOCKS_PER_REPLICA = 2
POLL_INTERVAL_SECONDS = 0.1

type Block = dict[str, Request]
type Result = Reply | str
"""A reply, or the reason for a failure."""


def _split_into_blocks(requests: Block, replica_count: int) -> list[Block]:
    """Split the requests in order. Those with the same image stay in one block, so that it is encoded once."""
    block_size = min(MAX_BLOCK_SIZE, len(requests) / (BLOCKS_PER_REPLICA * replica_count))
    blocks: list[Block] = []
    for _, group in groupby(requests.items(), lambda item: item[1].image.digest if item[1].image else item[0]):
        if not blocks or len(blocks[-1]) >= block_size:
            blocks.append({})
        blocks[-1].update(group)
    return blocks


class WorkQueue(cluster.ImageServer):
    """An actor that holds each block's unfinished requests, so that a block resumes after its worker dies."""

    def __init__(self, blocks: list[Block]) -> None:
        requests = [request for block in blocks for request in block.values()]
        super().__init__({image.digest: image.path for request in requests for image in request.images})
        self.blocks = blocks
        self.attempt_counts = Counter[int]()
        self.results: list[tuple[str, Result]] = []

    def get_block(self, index: int) -> Block | None:
        """Return the block's unfinished requests, or None after too many attempts without progress."""
        self.attempt_counts[index] += 1
        return self.blocks[index] if self.attempt_counts[index] <= 1 + cluster.MAX_RETRIES else None

    def put_result(self, index: int, key: str, result: Result) -> None:
        self.blocks[index].pop(key, None)
        self.attempt_counts[index] = 1
        self.results.append((key, result))

    def pop_results(self) -> list[tuple[str, Result]]:
        results, self.results = self.results, []
        return results


class _WorkerJob(Job):
    """A job for one block, which forwards each result to the work queue."""

    def __init__(self, llm: LLM, queue: Any, block_index: int, requests: Block) -> None:
        super().__init__(llm)
        self.queue = queue
        self.block_index = block_index
        self.pending = requests

    def store_reply(self, key: str, reply: Reply) -> None:
        ray.get(self.queue.put_result.remote(self.block_index, key, reply))

    def store_failure(self, key: str, reason: str) -> None:
        ray.get(self.queue.put_result.remote(self.block_index, key, reason))


class _Replica:
    """A Ray Data actor that starts the engine for its first block, and keeps it until the actor ends."""

    def __init__(self, llm: LLM, identity: str, driver_version: str, queue: Any) -> None:
        self.llm = llm
        self.identity = identity
        self.driver_version = driver_version
        self.queue = queue
        self.exit_stack = ExitStack()

    @cached_property
    def responder(self) -> Responder:
        engine = create_engine(self.llm, self.exit_stack.enter_context(cluster.open_worker_cache(self.driver_version)))
        if compute_digest(engine.get_identity()) != self.identity:
            raise EngineError(f"The worker has other weights for {self.llm.model} than this machine has.")
        return self.exit_stack.enter_context(engine.start())

    def __call__(self, rows: Mapping[str, Any]) -> dict[str, list[str]]:
        try:
            self._process_block(int(rows["item"][0]))
        except StancelabError as error:
            return {"error": [str(error)]}
        return {"error": [""]}

    def _process_block(self, index: int) -> None:
        block: Block | None = ray.get(self.queue.get_block.remote(index))
        if block is None:
            raise EngineError("it died each time that it was started. Check that it has enough memory for the model.")
        if not block:
            return
        respond = self.responder
        with tempfile.TemporaryDirectory(prefix="stancelab-") as directory:
            digests = {image.digest for request in block.values() for image in request.images}
            paths = cluster.fetch_images(self.queue, digests, Path(directory))
            requests = {key: request.with_image_paths(paths) for key, request in block.items()}
            respond(requests, _WorkerJob(self.llm, self.queue, index, requests))

    def __del__(self) -> None:
        self.exit_stack.close()


def _collect_results(queue: Any, job: Job, finished: threading.Event) -> None:
    is_finished = False
    while not is_finished:
        is_finished = finished.wait(POLL_INTERVAL_SECONDS)
        for key, result in ray.get(queue.pop_results.remote()):
            if isinstance(result, Reply):
                job.record_reply(key, result)
            else:
                job.record_failure(key, result)


def _distribute_requests(llm: RaySettings, identity: str, requests: Block, job: Job) -> None:
    resources, worker_count = cluster.plan_workers(llm.replica_gpus)
    blocks = _split_into_blocks(requests, worker_count)
    queue, replica_count = cluster.start_driver_actor(WorkQueue, blocks), min(worker_count, len(blocks))
    logger.info(f"Starting {replica_count} replica(s) of {llm.name} on the Ray cluster.")
    block_indices = ray.data.from_items(list(range(len(blocks))), override_num_blocks=len(blocks))
    block_indices.context.enable_progress_bars = block_indices.context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    statuses = block_indices.map_batches(
        _Replica,
        fn_constructor_args=(llm, identity, __version__, queue),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=replica_count, max_tasks_in_flight_per_actor=1),
        **resources,
    )
    finished = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        collector = executor.submit(_collect_results, queue, job, finished)
        try:
            for status in statuses.iter_batches(batch_size=None, prefetch_batches=0):
                if error := next(filter(None, status["error"]), None):
                    raise EngineError(f"On a Ray worker: {error}")
                if collector.done():
                    break
        finally:
            finished.set()
        collector.result()


@contextmanager
def connect_replicas(address: str, llm: RaySettings, identity: str) -> Generator[Responder]:
    """Yield a responder that runs `llm` on the cluster at `address`. Each worker's engine must have `identity`."""
    with cluster.connect_to_cluster(address):
        yield partial(_distribute_requests, llm, identity)
