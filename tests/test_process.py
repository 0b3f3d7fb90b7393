"""The toolkit as part of a process: signals, pickling, JAX's settings and versions, the compilation cache."""

import os
import pickle
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn
import discrete
from ctrnn.execution import compilation
from ctrnn.solvers import driver

NET = ctrnn.Network([[0.4, -0.9], [0.7, 0.2]], bias=[0.1, -0.3])
U = np.array([[0.5, 0.0], [-1.0, 0.3]])
CALLS = {
    "relax": lambda net: ctrnn.relax(net, u=U),
    "gradient": lambda net: ctrnn.gradient(net, U, U),
    "train": lambda net: ctrnn.train(net, U, U / 2, epochs=2),
    "verify": lambda net: ctrnn.verify(net, U, U),
    "simulate": lambda net: ctrnn.simulate(net, [0, 1, 2], u=U),
    "stability": lambda net: ctrnn.stability(net, U),
    "equilibria": ctrnn.equilibria,
    "slow_points": lambda net: ctrnn.slow_points(net, U),
    "attractor": ctrnn.attractor,
    "basins": lambda net: ctrnn.basins(net, samples=8),
    "continuation": lambda net: ctrnn.continuation(ctrnn.vary(net, "bias")[0], (0, 0.1), x0=[0, 0]),
    "analyze": ctrnn.analyze,
    "store": lambda _: ctrnn.store(np.eye(4)),
    "recall": lambda _: ctrnn.store(np.eye(4)).recall(np.eye(4)),
    "lddn": lambda _: discrete.gradient(discrete.narx(hidden=2), np.ones(20), np.ones(20)),
}
SLOW_CALLS = {
    "compare_solvers": lambda net: ctrnn.compare_solvers(
        net, [0, 1], u=U[0], solvers=["auto", "scipy:RK45"], budget=0.2
    ),
    "audit": lambda _: ctrnn.store(np.eye(8)).audit(),
    "fit": lambda _: discrete.fit(*np.random.default_rng(0).normal(size=(2, 60)), hidden=0, states=1),
}
ALL_CALLS = [*CALLS.values(), *(pytest.param(call, marks=pytest.mark.slow) for call in SLOW_CALLS.values())]


@pytest.mark.parametrize("call", ALL_CALLS, ids=[*CALLS, *SLOW_CALLS])
def test_result_pickles_and_ignores_strict_settings(call):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        result = call(NET)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_result_with_a_lambda_activation_pickles():
    result = pickle.loads(pickle.dumps(ctrnn.analyze(NET.replace(activation=lambda a: jnp.tanh(2 * a)))))
    assert result.network.activation(0.5) == pytest.approx(np.tanh(1))
    assert result.phase_space.equilibria.flow.activation(np.array([0.5])) == pytest.approx(np.tanh(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "compute_output",
    [
        lambda net: ctrnn.relax(net, u=U).output,
        lambda net: ctrnn.simulate(net, [0, 1, 2], u=lambda t: jnp.sin(t) * net.bias).output,
        lambda net: discrete.simulate(discrete.narx(hidden=2), jnp.ones(9) * net.bias[0]).outputs,
    ],
    ids=["relax", "simulate", "lddn"],
)
def test_traced_gradient_works_under_strict_promotion(compute_output):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        value, gradient = jax.jit(jax.value_and_grad(lambda net: compute_output(net).sum()))(NET)
    shifted = (
        compute_output(NET.replace(bias=NET.bias + 1e-3)).sum(),
        compute_output(NET.replace(bias=NET.bias - 1e-3)).sum(),
    )
    assert value == pytest.approx(np.mean(shifted), abs=1e-4)
    assert gradient.bias.sum() == pytest.approx((shifted[0] - shifted[1]) / 2e-3, rel=1e-2)


@pytest.mark.slow
def test_unknown_jax_release_uses_no_internal_option(monkeypatch):
    expected = ctrnn.simulate(NET, [0, 1, 2], u=U).x, ctrnn.relax(NET, u=U).x
    monkeypatch.setattr(compilation, "_MEASURED_RELEASES", ())
    monkeypatch.setattr(compilation, "set_xla_metadata", None)
    net = ctrnn.Network(
        np.pad(NET.weights, (0, 5)), bias=np.pad(NET.bias, (0, 5)), inputs=[0, 1], outputs=[0, 1]
    )
    np.testing.assert_allclose(ctrnn.simulate(net, [0, 1, 2], u=U).output, expected[0], atol=1e-6)
    np.testing.assert_allclose(ctrnn.relax(net, u=U).output, expected[1], atol=1e-8)


def test_splitting_the_loop_into_calls_keeps_the_trajectory(monkeypatch):
    oscillator, times = ctrnn.Network([[2, -3], [3, 2]]), np.linspace(0, 100, 51)
    expected = ctrnn.simulate(oscillator, times, x0=U, rtol=1e-9)
    monkeypatch.setattr(driver, "_COST_PER_CALL", 0)
    result = ctrnn.simulate(oscillator, times, x0=U, rtol=1e-9)
    assert (result.work.steps > 5 * driver._MIN_STEPS_PER_CALL).all()
    np.testing.assert_allclose(result.x, expected.x, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "ctrnn.simulate(ctrnn.Network.random(1000, gain=3), [0, 1e7], x0=np.ones((64, 1000)))",
        "ctrnn.simulate(ctrnn.Network([[2, -3], [3, 2]]), [0, 1e9], x0=np.ones((999, 2)), max_steps=10**8)",
        "ctrnn.stability(ctrnn.Network.random(7000), np.zeros(7000)).eigenvalues",
    ],
)
def test_sigint_interrupts_a_long_call(call):
    program = f"""
import signal, threading, numpy as np, ctrnn
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(8, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
{call}
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=45)
    assert completed.returncode != 0
    assert "KeyboardInterrupt" in completed.stderr


def test_sigterm_during_a_write_leaves_no_file(tmp_path):
    program = """
import sys, time
from ctrnn.core.atomic import write_atomically
from ctrnn.cli.common import run_program

def write_slowly():
    with write_atomically(sys.argv[1]):
        print("writing", flush=True)
        time.sleep(60)

run_program("test", "", {"write": write_slowly}, ["write"])
"""
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path / "result"], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"writing\n"
        child.terminate()
    assert child.returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_truncated_cache_entry_is_replaced(tmp_path):
    (tmp_path / "weights.csv").write_text("2,0\n0,2\n")
    command = [
        sys.executable,
        "-c",
        "from ctrnn.cli import main; main()",
        "analyze",
        tmp_path / "weights.csv",
    ]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    expected = subprocess.run(command, env=environment, capture_output=True, check=True)
    entries = list((tmp_path / "almeida").glob("*-cache"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    repeated = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert (repeated.stdout, repeated.stderr) == (expected.stdout, expected.stderr)
    assert min(entry.stat().st_size for entry in entries) > 100
