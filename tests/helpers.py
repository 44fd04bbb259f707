"""Helpers that tests of several packages share."""

import time

import huggingface_hub
import pandas as pd
import pytest


def create_posts(row_count):
    """Return a table of distinct, unlabelled, text-only posts."""
    return pd.DataFrame({"text": [f"post {index}." for index in range(row_count)], "target": "t"})


def requires_model(model_id):
    """Return a mark that skips a test if it would have to download `model_id` offline."""
    is_cached = isinstance(huggingface_hub.try_to_load_from_cache(model_id, "model.safetensors"), str)
    is_unavailable = huggingface_hub.constants.HF_HUB_OFFLINE and not is_cached
    return pytest.mark.skipif(is_unavailable, reason=f"{model_id} is not cached, and HF_HUB_OFFLINE is set")


def wait_until(condition, timeout=180):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} seconds."
        time.sleep(0.02)
