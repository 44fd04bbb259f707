"""Checks and timings of both stages on full-size random models. See `__main__.py`."""
