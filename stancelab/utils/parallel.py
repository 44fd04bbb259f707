"""Thread pools for work that releases the GIL, such as decoding and hashing images.

Threads, unlike processes, need no `__main__` guard in a user's script, and work in a notebook.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

MAX_WORKER_COUNT = 16


def get_worker_count() -> int:
    return min(MAX_WORKER_COUNT, os.process_cpu_count() or 1)


def map_ahead[T, R](function: Callable[[T], R], items: Iterable[T], lookahead: int) -> Generator[R]:
    """Yield `function(item)` for each item in order, while threads compute up to `lookahead` later results."""
    executor = ThreadPoolExecutor(get_worker_count())
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > lookahead:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
