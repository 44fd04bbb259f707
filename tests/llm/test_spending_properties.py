"""Any sequence of submissions, rejections, expiries, kills, prunes and reruns bills once and stays within the limit."""

import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stancelab import EngineError, InputError, generate
from stancelab.cache import Cache, KeyValueStore, prune
from stancelab.cache.batches import load_open_batches
from stancelab.cache.ledger import Ledger
from stancelab.llm.engines.batch import runner as batch_runner
from tests.helpers import create_posts
from tests.llm.providers import PRICES, KilledError, raise_killed_error
from tests.scripted import Server, create_completion, get_prompt

MAX_COST = 0.25
POSTS = create_posts(16)
TOLERANCE = 1e-9
DURABLE_WRITES = [(Ledger, "append_charge"), (KeyValueStore, "put_json"), (KeyValueStore, "remove")]


def kill_at_write(patch, kill_index):
    """Make the write at `kill_index` and every later one raise, so that nothing is stored after the kill."""
    write_indices = count()

    def guard_write(write):
        return lambda *arguments: raise_killed_error() if next(write_indices) >= kill_index else write(*arguments)

    for owner, name in DURABLE_WRITES:
        patch.setattr(owner, name, guard_write(getattr(owner, name)))


class SpendingMachine(RuleBasedStateMachine):
    """Reruns one job. `settled_bill` is the bill when it last finished, which ends the period of one `MAX_COST`."""

    def __init__(self):
        super().__init__()
        self.resources = ExitStack()
        self.server = self.resources.enter_context(Server(self.respond))
        self.cache = self.resources.enter_context(tempfile.TemporaryDirectory())
        Cache(self.cache)
        self.settled_bill = 0.0
        self.last_direct_prompt = None
        self.allowed_repeats = Counter()

    def teardown(self):
        self.resources.close()

    def respond(self, body):
        if self.server.active_count:
            self.last_direct_prompt = get_prompt(body)
        return create_completion(usage=(50, 150 + 50 * (len(self.server.bodies) % 4)))

    def run_job(self, use_batch):
        options = {"llm": "openai:m", "base_url": self.server.url, "concurrency": 1, "cache": self.cache, **PRICES}
        batch_count, self.last_direct_prompt = len(self.server.batches), None
        try:
            result = generate(POSTS, batch=use_batch, max_cost=MAX_COST, **options)
        except KilledError:
            self.allowed_repeats[self.last_direct_prompt] += 1  # Its reply may have been in flight.
        except EngineError:
            assert use_batch and self.server.batch_rejection_status
        else:
            self.check_limit()
            bill = self.server.compute_bill(**PRICES) - self.settled_bill
            assert result.cost - TOLERANCE <= bill <= result.cost + result.unconfirmed_cost + TOLERANCE
            assert all(submitted["status"] != "in_progress" for submitted in self.server.batches.values())
            self.settled_bill += bill
        assert use_batch or len(self.server.batches) == batch_count

    @rule(use_batch=st.booleans())
    def rerun_job(self, use_batch):
        self.run_job(use_batch)

    @initialize(starts_batch=st.booleans())
    def start_job(self, starts_batch):
        if starts_batch:
            self.kill_job_while_waiting()

    @rule()
    def kill_job_while_waiting(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.server, "hold_batches", True)
            patch.setattr(batch_runner, "sleep", raise_killed_error)
            self.run_job(use_batch=True)

    @rule(use_batch=st.booleans(), kill_index=st.integers(0, 24))
    def kill_job_at_write(self, use_batch, kill_index):
        with pytest.MonkeyPatch.context() as patch:
            kill_at_write(patch, kill_index)
            self.run_job(use_batch)

    @rule(status=st.sampled_from([400, 403]))
    def reject_batch(self, status):
        self.server.batch_rejection_status = status
        self.run_job(use_batch=True)
        self.server.batch_rejection_status = None

    @rule(expiry_period=st.sampled_from([1, 2, 1000]))
    def end_running_batches(self, expiry_period):
        line_numbers = count(1)
        self.server.should_expire = lambda body: next(line_numbers) % expiry_period == 0
        self.server.finish_batches()
        self.server.should_expire = lambda body: False

    @rule(removes_replies=st.booleans())
    def prune_cache(self, removes_replies):
        with suppress(InputError):  # The cache may not know the LLM yet.
            prune(self.cache, batches=True, llm="openai:m" if removes_replies else None)
        if removes_replies:
            self.allowed_repeats.update({prompt for prompt, _ in self.server.billed_usages})

    @invariant()
    def check_limit(self):
        assert self.server.compute_bill(**PRICES) - self.settled_bill <= MAX_COST + TOLERANCE

    @invariant()
    def check_running_batches_are_recorded(self):
        running_batches = (item for item in self.server.batches.values() if item["status"] == "in_progress")
        with Cache(self.cache) as cache:
            recorded_file_ids = {record.file_id for record in load_open_batches(cache)}
        assert {item["input_file_id"] for item in running_batches} <= recorded_file_ids

    @invariant()
    def check_single_billing(self):
        bill_counts = Counter(prompt for prompt, _ in self.server.billed_usages)
        assert max((bill_counts - self.allowed_repeats).values(), default=0) <= 1


TestSpending = SpendingMachine.TestCase
TestSpending.settings = settings(max_examples=10, stateful_step_count=8)
