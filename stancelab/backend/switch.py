"""The switch that disables every optimization in this package."""

import os


def are_optimizations_enabled() -> bool:
    """Return False if the environment variable `STANCELAB_OPTIMIZATIONS` is 0."""
    return os.environ.get("STANCELAB_OPTIMIZATIONS") != "0"
