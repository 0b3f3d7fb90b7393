import sys

import numpy as np
import pytest

from tests.processes import run_process

COMPILATION_COUNTER_PROGRAM = """
import atexit, collections, importlib, sys
from ctrnn.cli import common

events = collections.Counter()
check_paths = common.validate_paths

def register_listeners(*arguments, **options):  # every command calls this first, once the cache is set up
    from jax import monitoring
    common.validate_paths = check_paths
    monitoring.register_event_listener(lambda name, **_: events.update([name]))
    monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.update([name]))
    check_paths(*arguments, **options)

common.validate_paths = register_listeners
requests, hits = "/jax/core/compile/backend_compile_duration", "/jax/compilation_cache/cache_hits"
atexit.register(lambda: print(events[requests] - events[hits]))
importlib.import_module(sys.argv[1] + ".cli").main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "ctrnn train table.csv --input 1 --output 2 --epochs 2 -o net.npz",
        "ctrnn store table.csv -o memory.npz --report audit.json",
        "ctrnn analyze cycle.csv",
        "ctrnn compare table.csv --solvers auto,diffrax:Tsit5 --no-learning --budget 20",
        "discrete fit log.csv --input 1 --output 2 --hidden 2 --epochs 2 -o model.npz --json",
    ],
    ids=lambda command: command.split()[1],
)
def test_second_run_compiles_nothing(tmp_path, command):
    (tmp_path / "table.csv").write_text("0.5,-0.5\n0.5,0.5\n")
    (tmp_path / "cycle.csv").write_text("2,-3\n3,2\n")  # a contraction would compile nothing at all
    np.savetxt(tmp_path / "log.csv", np.random.default_rng(0).standard_normal((200, 2)))
    unset = dict.fromkeys(["JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"])
    first, second = (
        run_process(
            tmp_path,
            sys.executable,
            "-c",
            COMPILATION_COUNTER_PROGRAM,
            *command.split(),
            XDG_CACHE_HOME=str(tmp_path),
            **unset,
        )
        for _ in range(2)
    )
    assert int(first.split()[-1]) > int(second.split()[-1]) == 0
