"""Move a batch through the states of `BatchState`. Each is stored before the next step, for a restart to resume."""

import logging
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from stancelab.cache.batches import BatchRecord, BatchState
from stancelab.cache.ledger import Charge, Ledger
from stancelab.llm.cost import Prices, Usage
from stancelab.llm.engines.batch.client import BatchCallRejectedError, BatchClient
from stancelab.llm.engines.batch.output import BatchOutput, parse_batch_output
from stancelab.llm.engines.http_engine import HTTPEngine
from stancelab.llm.engines.protocol import Outcome
from stancelab.llm.job import Job
from stancelab.llm.messages import Reply
from stancelab.utils.errors import EngineError

logger = logging.getLogger(__name__)

FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


class BatchLifecycle:
    """Submits, resumes and collects the batches of one job. A batch is one charge in the job's budget.

    Attributes:
        current_keys: The key of each pending request, by the different key that an earlier version gave it.
    """

    def __init__(self, engine: HTTPEngine[Any], job: Job) -> None:
        self.engine = engine
        self.cache = engine.cache
        self.job = job
        self.client = BatchClient(engine)
        self.current_keys: dict[str, str] = {}

    def get_keys(self, batch: BatchRecord) -> list[str]:
        """Return the current cache keys of the batch's requests."""
        return [self.current_keys.get(key, key) for key in batch.keys]

    def submit_batch(self, batch: BatchRecord) -> None:
        """Create a batch whose file is uploaded."""
        batch.set_state(self.cache, BatchState.PREPARED)
        self._reserve_cost(batch)
        try:
            batch.id = self.client.create_batch(batch.file_id)
        except BatchCallRejectedError:
            self._discard_batch(batch)
            raise
        batch.set_state(self.cache, BatchState.RUNNING)
        logger.info(
            f"Submitted batch {batch.id} with {len(batch.keys):,} requests. "
            "You may stop now; the same command resumes it."
        )

    def resume_batch(self, batch: BatchRecord) -> bool:
        """Return whether the provider created an earlier command's batch. If not, it is discarded, never created."""
        if not batch.id:
            with self._detect_missing(batch):
                batch.id = self.client.find_batch(batch.file_id) or ""
            if not batch.id:
                self._discard_batch(batch)
                return False
        if batch.state != BatchState.CHARGED:
            batch.set_state(self.cache, BatchState.RUNNING)
            self._reserve_cost(batch)
        logger.info(f"Resuming batch {batch.id} with {len(batch.keys):,} requests.")
        return True

    def download_output(self, batch: BatchRecord) -> BatchOutput | None:
        """Return the output of a batch, or None if it is still running."""
        with self._detect_missing(batch):
            remote_batch = self.client.retrieve_batch(batch.id)
            if remote_batch.status not in FINAL_STATUSES:
                return None
            file_ids = filter(None, (remote_batch.output_file_id, remote_batch.error_file_id))
            lines = [line for file_id in file_ids for line in self.client.download_lines(file_id)]
        return parse_batch_output(
            remote_batch, lines, self.engine.llm.name, self.engine.api_key, self._get_prompt_texts
        )

    def collect_batch(self, batch: BatchRecord, output: BatchOutput) -> None:
        """Charge a batch and store its results. A request that is still pending afterwards must be sent again."""
        self._charge_batch(batch, output)
        fatal_error = None
        if output.status == "failed" and not output.is_queue_full:
            fatal_error = EngineError(f"Batch {batch.id} failed: {output.describe_errors()}")
        for stored_key, key in zip(batch.keys, self.get_keys(batch), strict=True):
            try:
                if outcome := output.outcomes.get(stored_key):
                    self._store_outcome(key, outcome, batch)
                elif output.status != "failed":
                    self.job.store_failure(key, output.describe_missing_line(batch.id))
            except EngineError as error:
                fatal_error = error
        batch.set_state(self.cache, BatchState.COLLECTED)
        if fatal_error:
            raise fatal_error

    def _store_outcome(self, key: str, outcome: Outcome, batch: BatchRecord) -> None:
        result = outcome.result
        self.job.calibrate_estimates(key, outcome.usage)
        if key in self.job.pending and self.engine.adapt_parameters(outcome, batch.parameters):
            return
        if isinstance(result, Reply):
            self.job.store_reply(key, result)
        elif isinstance(result, EngineError):
            raise result
        else:
            self.job.store_failure(key, str(result))

    def _get_prompt_texts(self, stored_key: str) -> list[str]:
        request = self.job.pending.get(self.current_keys.get(stored_key, stored_key))
        return request.texts if request else []

    def _get_prices(self, batch: BatchRecord) -> Prices | None:
        """Return the prices of the command that submitted the batch, since this one may have those without --batch."""
        return batch.prices or self.job.prices

    def _estimate_max_cost(self, batch: BatchRecord) -> float:
        """Return the batch's maximum cost. For a record of format 1, extrapolate it from the pending requests."""
        if batch.max_usage:
            return Usage(*batch.max_usage).apply_prices(self._get_prices(batch))
        usages = [self.job.estimate_calibrated_usage(key) for key in self.get_keys(batch) if key in self.job.pending]
        return sum(usages, Usage()).apply_prices(self.job.prices) * len(batch.keys) / max(1, len(usages))

    def _reserve_cost(self, batch: BatchRecord) -> None:
        self.job.budget.record_charge(Charge(batch.metadata_key, self._estimate_max_cost(batch)))

    def _charge_batch(self, batch: BatchRecord, output: BatchOutput) -> None:
        """Replace the batch's reservation with its usage, unless another process has charged that."""
        with self.cache.metadata.transaction():
            if batch.load_state(self.cache) in (BatchState.CHARGED, BatchState.COLLECTED):
                self.job.confirm_charge(batch.metadata_key, Usage(), None)
            else:
                self._replace_reservation(batch, output.usage, output.unknown_usage_count)
            batch.set_state(self.cache, BatchState.CHARGED)

    def _discard_batch(self, batch: BatchRecord) -> None:
        self._replace_reservation(batch, Usage())
        batch.set_state(self.cache, BatchState.DISCARDED)

    def _replace_reservation(self, batch: BatchRecord, usage: Usage, unknown_usage_count: int = 0) -> None:
        """Charge `usage` to this command, and to any interrupted one that still reserves the batch's maximum cost."""
        charges = []
        if unknown_usage_count:
            max_cost = self._estimate_max_cost(batch) * unknown_usage_count / len(batch.keys)
            charges.append(Charge(f"{batch.metadata_key}:unreported", max_cost))
            self.job.budget.record_charge(charges[0])
        charges.append(self.job.confirm_charge(batch.metadata_key, usage, self._get_prices(batch)))
        Ledger.replace_reservation(self.cache, batch.metadata_key, charges)

    @contextmanager
    def _detect_missing(self, batch: BatchRecord) -> Generator[None]:
        """Mark the batch as missing if the provider denies it. A provider that has no list of batches created none."""
        try:
            yield
        except BatchCallRejectedError as error:
            if error.status not in (403, 404):
                raise
            if batch.id or error.status == 403:
                batch.set_state(self.cache, BatchState.MISSING)
                raise EngineError(
                    f"{error} If another API key or project created batch {batch.id or batch.file_id}, use that one. "
                    "If it was deleted, `stancelab cache prune --batches` removes its record, and its requests are "
                    "sent again."
                ) from None
