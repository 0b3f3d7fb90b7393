"""Timers and Markdown tables for the benchmarks."""

import statistics
import subprocess
import sys
import time

import jax


def time_call(call):
    """Return the duration of one call in seconds, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def time_warm_calls(call, budget=0.5, compiles=True):
    """Repeat a call for `budget` seconds, and return its median duration and its result.

    The first call is excluded, unless `compiles` is false and that call alone exceeds `budget`.
    """
    first_seconds, result = time_call(call)
    if not compiles and first_seconds > budget:
        return first_seconds, result
    times = []
    while not times or sum(times) < budget:
        times.append(time_call(call)[0])
    return statistics.median(times), result


def time_in_new_process(setup, call):
    """Run the source strings `setup` and `call` in a new process. Return the call's seconds and peak MB."""
    program = f"""
import time
{setup}
start = time.perf_counter()
{call}
seconds = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(seconds, int(peak) / 1024)
"""
    completed = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    seconds, megabytes = completed.stdout.splitlines()[-1].split()
    return float(seconds), float(megabytes)


def format_duration(seconds):
    """Format a duration with three significant digits, in ms or s."""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def print_header(title, *columns):
    """Print the title and the header of a Markdown table."""
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    """Print a table row and flush it, so that a long run shows its progress."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
