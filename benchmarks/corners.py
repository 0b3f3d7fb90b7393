"""Every public call and every command: first and warm, on a small input and on one ten times larger.

    python -m benchmarks.corners [WORD ...]      # only the rows whose names contain one of the words

A call gets a fresh process with no compilation cache. There it runs on the small input, then on one that is
15% longer, where nothing should compile, and then on the large one. A command runs twice at each size, from
an empty cache. Growth is the large warm time over the small one: 10 is linear. A command's start-up is its
second run minus the time that the same command takes when repeated within one process.
"""

import contextlib
import inspect
import json
import math
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np

import ctrnn
import discrete
from benchmarks.timing import format_duration, print_header, print_row, time_call, time_warm_calls

UNITS, BITS = 24, 48
COMPARED_SOLVERS = ["auto", "scipy:LSODA"]  # the duration of a full comparison is set by its time limits


def draw_normal(*shape, seed=0):
    return np.random.default_rng([71, seed]).standard_normal(shape)


def build_network(units=UNITS, **options):
    return ctrnn.Network.random(units, gain=0.8, seed=71, bias=draw_normal(units) / 4, **options)


def build_stiff_network():
    return build_network(tau=np.geomspace(1e-4, 1, UNITS))


def build_symmetric_network():
    return build_network().replace(weights=(build_network().weights + build_network().weights.T) / 2)


def draw_pairs(count):
    return draw_normal(count, UNITS), np.tanh(draw_normal(count, UNITS, seed=1))


def draw_patterns(count):
    return (draw_normal(count, BITS) > 0).astype(int)


def draw_cues(count):
    return draw_patterns(20)[np.arange(count) % 20] ^ (draw_normal(count, BITS, seed=1) > 1.3)


def simulate_plant(rows):
    """Return the input and output of a second-order plant with saturation."""
    u, y = np.repeat(draw_normal(rows), 4)[:rows], np.zeros(rows)
    for t in range(2, rows):
        y[t] = 1.3 * y[t - 1] - 0.55 * y[t - 2] + 0.3 * np.tanh(u[t - 1])
    return u, y + 0.01 * draw_normal(rows, seed=1)


def build_narx():
    return discrete.narx(3, 2, 7, seed=71)


def load_memory():
    return ctrnn.load("memory.npz")


def load_model():
    return discrete.load("model.npz")


def save_and_get_path(package, source):
    package.save(source, "saved.npz")
    return "saved.npz"


def step_through_log(plant, u, y):
    measure_process = plant.start(u[:20], y[:20])
    return [measure_process.step(*sample) for sample in zip(u[20:], y[20:], strict=True)]


def build_architectures(size):
    nets = [discrete.fir(size), discrete.iir(size, size), discrete.time_delay(size)]
    nets += [
        discrete.distributed_delay((size, size)),
        discrete.elman(size),
        discrete.hamming(draw_patterns(size)),
    ]
    return nets, discrete.close_loop(discrete.open_loop(discrete.narx(size, size)))


def build_jitted_gradient(call, count):
    """Return a jitted gradient of a call's squared output with respect to the network."""
    gradient = jax.jit(jax.grad(lambda net, u: (call(net, u=u).output ** 2).sum()))
    return partial(gradient, build_network(), draw_pairs(count)[0])


TIMES = np.linspace(0, 8, 40)

# name: (small size, unit of the size, function from a size to the call with its arguments bound)
CALLS = {
    "ctrnn.Network": (100, "units", lambda n: partial(ctrnn.Network, draw_normal(n, n))),
    "ctrnn.simulate": (
        20,
        "patterns",
        lambda n: partial(ctrnn.simulate, build_network(), TIMES, u=draw_pairs(n)[0]),
    ),
    "ctrnn.simulate, stiff": (
        20,
        "patterns",
        lambda n: partial(ctrnn.simulate, build_stiff_network(), TIMES, u=draw_pairs(n)[0]),
    ),
    "ctrnn.simulate, Signal": (
        100,
        "samples",
        lambda n: partial(
            ctrnn.simulate, build_network(), np.arange(n), u=ctrnn.Signal(np.arange(n), draw_pairs(n)[0])
        ),
    ),
    "ctrnn.relax": (20, "patterns", lambda n: partial(ctrnn.relax, build_network(), u=draw_pairs(n)[0])),
    "ctrnn.relax, stiff": (
        20,
        "patterns",
        lambda n: partial(ctrnn.relax, build_stiff_network(), u=draw_pairs(n)[0]),
    ),
    "ctrnn.relax, in jit and grad": (20, "traced patterns", partial(build_jitted_gradient, ctrnn.relax)),
    "ctrnn.simulate, in jit and grad": (
        20,
        "traced patterns",
        partial(build_jitted_gradient, partial(ctrnn.simulate, times=TIMES)),
    ),
    "ctrnn.stability": (
        20,
        "patterns",
        lambda n: lambda: ctrnn.stability(build_network(), draw_pairs(n)[1]).margin,
    ),
    "ctrnn.adjoint": (40, "units", lambda n: partial(ctrnn.adjoint, build_network(n), draw_normal(n))),
    "ctrnn.energy": (
        20,
        "patterns",
        lambda n: partial(ctrnn.energy, build_symmetric_network(), draw_pairs(n)[1]),
    ),
    "ctrnn.gradient": (20, "patterns", lambda n: partial(ctrnn.gradient, build_network(), *draw_pairs(n))),
    "ctrnn.train, 30 epochs": (
        20,
        "patterns",
        lambda n: partial(ctrnn.train, build_network(), *draw_pairs(n), epochs=30),
    ),
    "ctrnn.check_gradient": (
        1000,
        "parameters",
        lambda n: partial(
            ctrnn.check_gradient, lambda p: np.sin(p).sum(), draw_normal(n), np.cos(draw_normal(n))
        ),
    ),
    "ctrnn.verify": (20, "patterns", lambda n: partial(ctrnn.verify, build_network(), *draw_pairs(n))),
    "ctrnn.store": (10, "memories", lambda n: partial(ctrnn.store, draw_patterns(n))),
    "ctrnn.store, 100 steps": (
        10,
        "memories",
        lambda n: partial(ctrnn.store, draw_patterns(n), hidden=4 * n // 5, steps=100),
    ),
    "Memory.recall": (100, "cues", lambda n: partial(load_memory().recall, draw_cues(n))),
    "Memory.add": (3, "memories", lambda n: partial(load_memory().add, draw_patterns(20 + n)[20:])),
    "Memory.audit": (20, "cues", lambda n: partial(load_memory().audit, cues=n)),
    "ctrnn.equilibria": (3, "units", lambda n: partial(ctrnn.equilibria, build_network(n))),
    "ctrnn.slow_points": (
        20,
        "starts",
        lambda n: partial(ctrnn.slow_points, build_network(), draw_pairs(n)[1]),
    ),
    "ctrnn.attractor": (3, "units", lambda n: partial(ctrnn.attractor, build_network(n), draw_normal(n))),
    "ctrnn.basins": (100, "starts", lambda n: partial(ctrnn.basins, build_network(), samples=n)),
    "ctrnn.continuation": (
        3,
        "units",
        lambda n: partial(ctrnn.continuation, ctrnn.vary(build_network(n), "gain")[0], (0, 2)),
    ),
    "ctrnn.analyze, with page": (3, "units", lambda n: lambda: ctrnn.analyze(build_network(n)).to_html()),
    "ctrnn.compare_solvers, two": (
        3,
        "units",
        lambda n: partial(
            ctrnn.compare_solvers, build_network(n), TIMES, solvers=COMPARED_SOLVERS, budget=0.2
        ),
    ),
    "ctrnn.save": (100, "units", lambda n: partial(ctrnn.save, build_network(n), "saved.npz")),
    "ctrnn.load": (100, "units", lambda n: partial(ctrnn.load, save_and_get_path(ctrnn, build_network(n)))),
    "discrete's ready-made networks": (4, "delays", lambda n: partial(build_architectures, n)),
    "discrete.euler": (40, "units", lambda n: partial(discrete.euler, build_network(n), 0.1)),
    "discrete.simulate": (
        400,
        "rows",
        lambda n: partial(discrete.simulate, build_narx(), simulate_plant(n)[0]),
    ),
    "discrete.gradient": (
        400,
        "rows",
        lambda n: partial(discrete.gradient, build_narx(), *simulate_plant(n)),
    ),
    "discrete.jacobian": (
        400,
        "rows",
        lambda n: partial(discrete.jacobian, build_narx(), simulate_plant(n)[0]),
    ),
    "discrete.train, 10 epochs": (
        400,
        "rows",
        lambda n: partial(discrete.train, build_narx(), *simulate_plant(n), epochs=10),
    ),
    "discrete.adapt": (
        400,
        "rows",
        lambda n: partial(discrete.adapt, build_narx(), *simulate_plant(n), rate=1e-3),
    ),
    "discrete.gradient_flow": (
        400,
        "rows",
        lambda n: partial(discrete.gradient_flow, build_narx(), simulate_plant(n)[0]),
    ),
    "discrete.verify": (400, "rows", lambda n: partial(discrete.verify, build_narx(), *simulate_plant(n))),
    "discrete.fit, 10 epochs": (400, "rows", lambda n: partial(discrete.fit, *simulate_plant(n), epochs=10)),
    "Model.simulate": (
        400,
        "rows",
        lambda n: partial(load_model().simulate, simulate_plant(n)[0], simulate_plant(n)[1][:20]),
    ),
    "Model.predict": (400, "rows", lambda n: partial(load_model().predict, *simulate_plant(n), horizon=5)),
    "Model.forecast": (
        400,
        "rows",
        lambda n: partial(load_model().forecast, simulate_plant(n)[1][:50], n - 50, simulate_plant(n)[0]),
    ),
    "Model.start and step": (
        400,
        "rows",
        lambda n: partial(step_through_log, load_model(), *simulate_plant(n)),
    ),
    "discrete.assess": (400, "rows", lambda n: partial(discrete.assess, load_model(), *simulate_plant(n))),
    "discrete.export": (
        1,
        "models",
        lambda n: lambda: [discrete.export(load_model(), "m.py") for _ in range(n)],
    ),
    "discrete.save": (50, "units", lambda n: partial(discrete.save, discrete.elman(n), "saved.npz")),
    "discrete.load": (
        50,
        "units",
        lambda n: partial(discrete.load, save_and_get_path(discrete, discrete.elman(n))),
    ),
}
# A different size in these units is expected to recompile.
_SHAPE_CHANGING_UNITS = {"units", "memories", "models", "delays", "parameters", "traced patterns"}


def build_log_table(rows):
    return np.column_stack(simulate_plant(rows))


def build_forecast_table(rows):
    return np.column_stack(
        [simulate_plant(rows)[0], np.where(np.arange(rows) < rows - 20, simulate_plant(rows)[1], np.nan)]
    )


# The command, which reads table.csv: (small size, unit of the size, function from a size to the table)
COMMANDS = {
    "ctrnn store table.csv -o out.npz": (10, "patterns", draw_patterns),
    "ctrnn recall memory.npz table.csv": (100, "cues", draw_cues),
    "ctrnn train table.csv --input 1 --output 2 --epochs 30 -o out.npz": (100, "rows", build_log_table),
    "ctrnn analyze table.csv -o out.html": (3, "units", lambda n: build_network(n).weights),
    f"ctrnn compare table.csv --solvers {','.join(COMPARED_SOLVERS)} --budget 0.2": (
        3,
        "units",
        lambda n: build_network(n).weights,
    ),
    "lddn fit table.csv --input 1 --output 2 --epochs 10 -o out.npz": (400, "rows", build_log_table),
    "lddn simulate model.npz table.csv --input 1 --output 2": (400, "rows", build_log_table),
    "lddn predict model.npz table.csv --input 1 --output 2 --horizon 5": (400, "rows", build_log_table),
    "lddn forecast model.npz table.csv --input 1 --output 2 --steps 20": (400, "rows", build_forecast_table),
    "lddn report model.npz table.csv --input 1 --output 2 -o out.html": (400, "rows", build_log_table),
}
STARTUP_COMMANDS = ["ctrnn --help", "lddn --help", "lddn export model.npz -o out.py"]


def measure_call(name):
    """Print one call's row. This runs in the fresh process."""
    size, size_unit, build_call = CALLS[name]
    events, cells, times = [], [], []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    compiles = "–"
    for scale in (1, 10):
        call = build_call(scale * size)
        first, _ = time_call(call)
        times.append(time_warm_calls(call, 0.2, compiles=False)[0])
        cells += [
            format_duration(first),
            format_duration(times[-1]),
            format_peak_memory(resource.getrusage(resource.RUSAGE_SELF)),
        ]
        if scale == 1 and size_unit not in _SHAPE_CHANGING_UNITS:
            call = build_call(math.ceil(1.15 * size))
            events.clear()
            call()
            compiles = events.count("/jax/core/compile/backend_compile_duration")
    print_row(f"`{name}`", f"{size} {size_unit}", *cells, f"{times[1] / times[0]:.1f}", compiles)


def measure_command(command, jax_seconds):
    size, size_unit, table = COMMANDS[command]
    cells, times = [], []
    for scale in (1, 10):
        np.savetxt("table.csv", table(scale * size), "%.6g", ",")
        with tempfile.TemporaryDirectory() as cache:
            (first, peak), (second, _) = (measure_process(command, cache) for _ in range(2))
            if scale == 1:
                startup_seconds = second - measure_repeated_command(command, cache)
        cells += [format_duration(first), format_duration(second), peak]
        times.append(second)
    ratios = times[1] / times[0], startup_seconds / jax_seconds
    print_row(f"`{command}`", f"{size} {size_unit}", *cells, *(f"{ratio:.1f}" for ratio in ratios))


def measure_repeated_command(command, cache):
    """Return the seconds that a command takes in a process that has already run it."""
    program, *arguments = command.split()
    script = f"""
import contextlib, time
from {"ctrnn" if program == "ctrnn" else "discrete"}.cli import main
for _ in range(2):
    start = time.perf_counter()
    with contextlib.suppress(SystemExit):
        main({arguments})
print(time.perf_counter() - start)
"""
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    completed = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, check=True
    )
    return float(completed.stdout.splitlines()[-1])


def measure_process(command, cache="."):
    """Run a program of this environment, and return its duration and peak memory."""
    program, *arguments = command.split() if isinstance(command, str) else command
    environment = os.environ | {"XDG_CACHE_HOME": os.path.abspath(cache)}
    with tempfile.TemporaryFile("w+") as messages:
        start = time.perf_counter()
        process = subprocess.Popen(
            [Path(sysconfig.get_path("scripts"), program), *arguments],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=messages,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            messages.seek(0)
            sys.exit(f"{command} failed:\n{messages.read()}")
    return seconds, format_peak_memory(usage)


def format_peak_memory(usage):
    return f"{usage.ru_maxrss / (2**20 if sys.platform == 'darwin' else 2**10):.0f}"


def run_in_new_process(function, *arguments):
    program = f"from benchmarks import corners; corners.{function.__name__}(*{json.dumps(arguments)})"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def save_prerequisites(names):
    """Save the files that the selected rows load, so that their processes start with nothing compiled."""
    if any(name.startswith(("Memory", "ctrnn recall")) for name in names):
        ctrnn.save(ctrnn.store(draw_patterns(20)), "memory.npz")
    if any(word in name for name in names for word in ["Model", "model.npz", "assess", "export"]):
        with warnings.catch_warnings(action="ignore"):
            discrete.save(discrete.fit(*simulate_plant(400), epochs=10), "model.npz")


def find_uncovered_functions():
    """Return the public functions that this benchmark does not call."""
    source = Path(__file__).read_text(encoding="utf-8")
    names = [(package, name) for package in (ctrnn, discrete) for name in package.__all__]
    missing = [(package, name) for package, name in names if f"{package.__name__}.{name}" not in source]
    return [name for package, name in missing if not inspect.isclass(getattr(package, name))]


def main(words):
    calls, commands, startup_commands = (
        [name for name in names if not words or any(word in name for word in words)]
        for names in (CALLS, COMMANDS, STARTUP_COMMANDS)
    )
    if not calls + commands + startup_commands:
        sys.exit(__doc__)
    for name in [name for name in os.environ if name.startswith("JAX_") and "CACHE" in name]:
        del os.environ[name]
    run_in_new_process(save_prerequisites, calls + commands + startup_commands)
    sizes = ["small input", "first", "warm", "peak MB", "×10: first", "warm", "peak MB", "growth"]
    if calls:
        print_header("Calls", "call", *sizes, "compiles at +15%")
    for name in calls:
        run_in_new_process(measure_call, name)
    if commands or startup_commands:
        jax_seconds = min(measure_process([sys.executable, "-c", "import jax"])[0] for _ in range(3))
        title = f"Commands (importing JAX takes {format_duration(jax_seconds)})"
        print_header(title, "command", *sizes, "start-up ÷ import of JAX")
        for command in commands:
            measure_command(command, jax_seconds)
        for command in startup_commands:
            first, second = (measure_process(command)[0] for _ in range(2))
            print_row(
                f"`{command}`",
                "–",
                format_duration(first),
                format_duration(second),
                *"–" * 5,
                f"{second / jax_seconds:.1f}",
            )
    if not words and (missing := find_uncovered_functions()):
        sys.exit(f"These public functions have no row: {', '.join(missing)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        main(sys.argv[1:])
