"""Keeping Ctrl-C effective during native calls, which Python cannot interrupt.

A call that may take seconds runs on a worker thread while the main thread waits. After Ctrl-C the worker
finishes that one call in the background, and its result is dropped. Solver loops return periodically.
"""

import atexit
import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from ctrnn.core.arrays import is_traced
from ctrnn.core.precision import use_float64

P = ParamSpec("P")
T = TypeVar("T")

_THREAD_LOCAL_SETTINGS: tuple[Any, ...] = jax.default_device, jax.log_compiles, jax.explain_cache_misses
_MAX_INLINE_SECONDS = 0.05  # a thread costs 0.2 ms, which is significant for a shorter call
_MAX_INLINE_ENTRIES = 2**18  # eigenvalues of a matrix of this size take 0.3 s
_WORKER_NAME, _EXIT_TIMEOUT_SECONDS = "ctrnn-native-call", 1.2
_POLL_SECONDS = 0.2  # on Windows a signal does not end a wait


def run_interruptibly(function: Callable[[], T]) -> T:
    """Call a function of concrete values under `use_float64()` on a worker thread, and wait for it."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    future: Future[T] = Future()
    context = contextvars.copy_context()
    settings = [(setting, setting.value) for setting in _THREAD_LOCAL_SETTINGS]

    def run_on_worker() -> None:
        try:
            with use_float64(), contextlib.ExitStack() as stack:
                for setting, value in settings:
                    stack.enter_context(setting(value))
                future.set_result(jax.block_until_ready(context.run(function)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_on_worker, name=_WORKER_NAME, daemon=True).start()
    while not wait([future], _POLL_SECONDS).done:
        pass
    return future.result()


def _join_workers() -> None:
    """Wait briefly for workers, because a native call that returns during shutdown aborts the process."""
    for thread in threading.enumerate():
        if thread.name == _WORKER_NAME:
            thread.join(_EXIT_TIMEOUT_SECONDS)


atexit.register(_join_workers)


def guard_kernel(kernel: Callable[P, T]) -> Callable[P, T]:
    """Wrap a jitted function to run interruptibly if it may compile or its previous call was slow."""
    fast_signatures: set[Any] = set()

    def call_guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        signature = structure, *[getattr(leaf, "shape", None) for leaf in leaves]
        start = time.perf_counter()
        if signature in fast_signatures:
            result = jax.block_until_ready(kernel(*arguments, **keywords))
        else:
            result = run_interruptibly(lambda: kernel(*arguments, **keywords))
        is_fast = time.perf_counter() - start < _MAX_INLINE_SECONDS
        (fast_signatures.add if is_fast else fast_signatures.discard)(signature)
        return result

    return call_guarded


def guard_linear_algebra(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function to run interruptibly if its arguments contain a large NumPy array."""

    @functools.wraps(function)
    def call_guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        arrays = jax.tree.leaves(arguments)
        is_large = any(isinstance(array, np.ndarray) and array.size > _MAX_INLINE_ENTRIES for array in arrays)
        if is_large and not is_traced(arguments):
            return run_interruptibly(lambda: function(*arguments, **keywords))
        return function(*arguments, **keywords)

    return call_guarded
