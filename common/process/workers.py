"""Spreads plain Python work over this machine's cores, in forked processes."""

import itertools
import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

from .lifetime import end_with_parent

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_MOST_WORKERS = 8
"""One process that reads the jobs cannot feed more."""
_JOBS_WITHOUT_WORKERS = 4


def _start_worker() -> None:
    """Ties the worker to its parent, whose locks it would otherwise go on holding."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent(signal.SIGKILL)


def in_order(
    work: Callable[[_Job], _Result], jobs: Iterable[_Job], cores: int
) -> Iterator[_Result]:
    """Maps `work` over the jobs in other processes, and keeps the order of results and errors.

    The first few jobs run here, so that a small input starts no process. Jobs are read only a
    little ahead.
    """
    jobs, workers = iter(jobs), min(cores, _MOST_WORKERS)
    yield from map(work, itertools.islice(jobs, _JOBS_WITHOUT_WORKERS if workers > 1 else None))
    running: deque[Future[_Result]] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker) as pool:
        while True:
            try:
                running.append(pool.submit(work, next(jobs)))
            except StopIteration:
                break
            except Exception:
                yield from (job.result() for job in running)  # An earlier job's error comes first.
                raise
            if len(running) > 2 * workers:
                yield running.popleft().result()
        yield from (job.result() for job in running)
