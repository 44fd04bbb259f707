"""Readers of public benchmarks. Each takes a directory, and returns a table and the name of a bundled codebook."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from stancelab.data.benchmarks.mmsd import read_mmsd
from stancelab.data.benchmarks.multiclimate import download_multiclimate, read_multiclimate
from stancelab.data.benchmarks.tweet_stance import read_tweet_stance

BENCHMARKS: dict[str, Callable[[Path], tuple[pd.DataFrame, str]]] = {
    "multiclimate": read_multiclimate,
    "tweet-stance": read_tweet_stance,
    "mmsd": read_mmsd,
}
DOWNLOADS: dict[str, Callable[[], Path]] = {"multiclimate": download_multiclimate}
"""For each benchmark that can be downloaded, the function that returns its directory."""
