"""Thread pools. Compiled kernels release the GIL, so threads can run them in parallel."""

import collections
import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import threadpoolctl

A = TypeVar("A")
B = TypeVar("B")

_MAX_THREAD_COUNT = 8
_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNT = min(_CORE_COUNT, _MAX_THREAD_COUNT)
_MIN_THREADED_PRODUCT = 2**18  # multiplications; BLAS uses no threads for fewer

_pool = ThreadPoolExecutor(THREAD_COUNT)  # it starts no thread until one is needed
_lock = threading.Lock()
_blas_limit_count = 0
_restore_blas = contextlib.ExitStack()


def map_parallel(function: Callable[[A], B], items: Sequence[A]) -> list[B]:
    """Map a function over items on several threads. It must set JAX's precision, which is thread-local.

    The calling thread processes items too, which lowers the latency of short batches and allows nested calls.
    """
    pending = collections.deque(enumerate(items))
    results: list[Any] = [None] * len(items)

    def process_items() -> None:
        try:
            for index, item in iter(pop_item, None):
                results[index] = function(item)
        finally:
            with _lock:
                pending.clear()  # after an error or Ctrl-C, the other threads stop too

    def pop_item() -> tuple[int, A] | None:
        with _lock:
            return pending.popleft() if pending else None

    futures = [_pool.submit(process_items) for _ in range(min(THREAD_COUNT, len(items)) - 1)]
    process_items()
    for future in futures:
        if not future.cancel():
            future.result()
    return results


@functools.cache
def _get_blas_controller(has_scipy: bool) -> threadpoolctl.ThreadpoolController:
    """Find the BLAS libraries. That is slow, so it is repeated only after SciPy has loaded its own."""
    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads(multiplication_count: float = math.inf) -> Iterator[None]:
    """Limit BLAS to one thread: idle BLAS threads spin, which can slow the next kernel several times over.

    The limit holds for the whole process, so it is lifted when the last concurrent caller exits.
    """
    global _blas_limit_count
    if multiplication_count < _MIN_THREADED_PRODUCT:
        yield
        return
    with _lock:
        if not _blas_limit_count:
            _restore_blas.enter_context(
                _get_blas_controller("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
            )
        _blas_limit_count += 1
    try:
        yield
    finally:
        with _lock:
            _blas_limit_count -= 1
            if not _blas_limit_count:
                _restore_blas.close()
