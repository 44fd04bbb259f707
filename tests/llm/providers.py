"""Scripted behaviours of a paid provider, and simulated kills of its client."""

from contextlib import contextmanager

import pytest

from stancelab.llm.engines.batch import runner as batch_runner
from tests.scripted import create_completion, get_token_limit

PRICES = {"price_in": 10, "price_out": 100}


class KilledError(Exception):
    """Ends a command at the point where a test simulates SIGKILL."""


def raise_killed_error(*_):
    raise KilledError


@contextmanager
def kill_while_waiting(server):
    """Expect the block to wait for a running batch, and end it there."""
    server.hold_batches = True
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(batch_runner, "sleep", raise_killed_error)
        yield
    server.hold_batches = False


def respond_after_reasoning(body):
    """Spend 1,000 tokens on reasoning before the answer."""
    return create_completion("favor") if get_token_limit(body) > 1000 else create_completion("", finish_reason="length")
