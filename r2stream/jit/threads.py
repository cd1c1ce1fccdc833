"""One pool of worker threads, shared by every caller and made anew after a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, islice

from r2stream.jit.allocator import reuse_large_blocks

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Each worker holds a batch in memory, and past eight the single reader is the limit.
WORKERS = min(_CORES, 8)
_MIN_ROWS_PER_WORKER = 100_000


@cache
def pool() -> ThreadPoolExecutor:
    reuse_large_blocks()
    return ThreadPoolExecutor(WORKERS, thread_name_prefix="r2stream")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)


def map_in_order[T, R](work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on the pool, reading only a little ahead. `work` must not itself wait on the pool."""
    rest = iter(items)
    first = list(islice(rest, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    running: deque[Future[R]] = deque()
    for item in chain(first, rest):
        running.append(pool().submit(work, item))
        if len(running) > WORKERS:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def map_ranges[R](work: Callable[[int, int], R], count: int, rows_each: int = 1) -> list[R]:
    """Call `work(start, stop)` on even shares of `range(count)`, where an item costs `rows_each` rows."""
    shares = min(WORKERS, count, count * rows_each // _MIN_ROWS_PER_WORKER)
    if shares < 2:
        return [work(0, count)]
    edges = [count * share // shares for share in range(shares + 1)]
    others = [pool().submit(work, edges[share], edges[share + 1]) for share in range(1, shares)]
    try:
        return [work(0, edges[1]), *(other.result() for other in others)]
    finally:
        wait(others)  # After an error the caller closes what they read.
