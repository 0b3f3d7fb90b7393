"""LDDNs against hand-written JAX and pyrenn: `python -m benchmarks.lddn [section ...]`.

The JAX baseline is a jitted `lax.scan` written for each network, under `grad` or `jacfwd`, in float64, with
its data already on the device. Its Levenberg-Marquardt iteration is one jitted function: the Jacobian, JᵀJ, a
solve and one trial simulation. `discrete` is called through its public functions with NumPy arrays,
validation included, and `simulate` returns every layer where the baseline returns only the output.

The error is the largest difference from the baseline's result, relative to its largest entry. Times are warm
medians. Our time per iteration is that of `train` divided by its epochs, so it includes the set-up and every
rejected trial. pyrenn's is one iteration of `train_LM`, minus the first Jacobian. First calls and memory are
measured in new processes without a compilation cache, after the imports.
"""

import contextlib
import io
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

import discrete
from benchmarks.timing import (
    format_duration,
    print_header,
    print_row,
    time_call,
    time_in_new_process,
    time_warm_calls,
)
from discrete import Layer

LENGTHS = (1_000, 10_000, 100_000)
TIME_LIMIT = 0.15
EPOCHS = 8


def push_value(line, value):
    return jnp.concatenate([value[None], line[:-1]])


def scan_narx(net, p):
    w, b = net.weights, net.biases
    from_p, from_out = w["p", "hidden"][:, :, 0].T, w["out", "hidden"][:, :, 0].T

    def step(lines, sample):
        inputs = push_value(lines[0], sample)
        hidden = jnp.tanh(from_p @ inputs + from_out @ lines[1] + b["hidden"])
        out = w["hidden", "out"][0, 0] @ hidden + b["out"][0]
        return (inputs, push_value(lines[1], out)), out

    return jax.lax.scan(step, (jnp.zeros(3), jnp.zeros(2)), p)[1]


def scan_elman(net, p):
    w, b = net.weights, net.biases

    def step(hidden, sample):
        hidden = jnp.tanh(
            w["p", "hidden"][0, :, 0] * sample + w["hidden", "hidden"][0] @ hidden + b["hidden"]
        )
        return hidden, w["hidden", "out"][0, 0] @ hidden + b["out"][0]

    return jax.lax.scan(step, jnp.zeros_like(b["hidden"]), p)[1]


def build_irregular_network():
    return discrete.Network(
        {"p": 1},
        {"a": Layer(6, "tanh"), "b": Layer(4, "logistic"), "out": Layer(1, "linear")},
        {
            ("p", "a"): [0, 2],
            ("a", "b"): [0, 1],
            ("b", "a"): [1],
            ("out", "a"): [1, 3],
            ("b", "b"): [2],
            ("b", "out"): [0],
            ("p", "out"): [1],
        },
        ["out"],
    )


def scan_irregular(net, p):
    w, bias = net.weights, net.biases

    def step(lines, sample):
        ps, a1, b1, b2, outs = lines
        from_p = w["p", "a"][0, :, 0] * sample + w["p", "a"][1, :, 0] * ps[1]
        from_out = w["out", "a"][0, :, 0] * outs[0] + w["out", "a"][1, :, 0] * outs[2]
        a = jnp.tanh(from_p + from_out + w["b", "a"][0] @ b1 + bias["a"])
        b = jax.nn.sigmoid(w["a", "b"][0] @ a + w["a", "b"][1] @ a1 + w["b", "b"][0] @ b2 + bias["b"])
        out = w["b", "out"][0, 0] @ b + w["p", "out"][0, 0, 0] * ps[0] + bias["out"][0]
        return (push_value(ps, sample), a, b, b1, push_value(outs, out)), out

    return jax.lax.scan(step, tuple(map(jnp.zeros, (2, 6, 4, 4, 3))), p)[1]


SMALL_NETWORKS = {
    "NARX 10": (discrete.narx(), scan_narx),
    "Elman 10": (discrete.elman(), scan_elman),
    "irregular": (build_irregular_network(), scan_irregular),
}
WIDE_NETWORKS = {
    "NARX 256": (discrete.narx(hidden=256), scan_narx),
    "Elman 256": (discrete.elman(256), scan_elman),
}


def generate_data(steps):
    """Return an input and the noisy response of a nonlinear plant."""
    random = np.random.default_rng(0)
    p = random.standard_normal(steps)
    response = discrete.simulate(discrete.narx(hidden=20, seed=7), 2 * p).outputs
    return p, response + 0.05 * random.standard_normal(steps)


def build_jobs(net, simulate_baseline, p, y):
    """Return for each job our call, and the baseline's function of (parameters, p, y)."""

    def compute_outputs(parameters, p, _):
        return simulate_baseline(net.with_parameters(parameters), p)

    def compute_loss(parameters, p, y):
        return jnp.sum((y - compute_outputs(parameters, p, y)) ** 2)

    def take_lm_step(parameters, p, y):
        rows, outputs = jax.jacfwd(lambda values: (compute_outputs(values, p, y),) * 2, has_aux=True)(
            parameters
        )
        step = jax.scipy.linalg.solve(
            rows.T @ rows + jnp.eye(len(parameters)), rows.T @ (y - outputs), assume_a="pos"
        )
        return compute_loss(parameters + step, p, y)

    def compute_gradient():
        result = discrete.gradient(net, p, y)
        return result.weights, result.biases

    return {
        "simulate": (lambda: discrete.simulate(net, p).outputs, compute_outputs),
        "gradient": (compute_gradient, jax.grad(compute_loss)),
        "Jacobian": (lambda: discrete.jacobian(net, p).matrix, jax.jacfwd(compute_outputs)),
        "LM iteration": (
            lambda: discrete.train(net, p, y, epochs=EPOCHS, progress=False).losses,
            take_lm_step,
        ),
    }


def compare_with_jax(networks, lengths, job_names):
    for name, (net, simulate_baseline) in networks.items():
        for steps in lengths:
            p, y = generate_data(steps)
            cells = []
            for job, (call, baseline) in build_jobs(net, simulate_baseline, p, y).items():
                if job not in job_names:
                    continue
                seconds, result = time_warm_calls(call, TIME_LIMIT)
                with jax.enable_x64(True):
                    arguments = [jnp.asarray(array) for array in (net.parameters, p, y)]
                    compiled = jax.jit(baseline).lower(*arguments).compile()
                    baseline_seconds, expected = time_warm_calls(
                        lambda f=compiled, a=arguments: f(*a), TIME_LIMIT, compiles=False
                    )
                if job == "LM iteration":
                    seconds, note = seconds / (len(result) - 1), ""
                else:
                    actual = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)])
                    error = np.abs(actual - np.ravel(expected)).max() / np.abs(np.ravel(expected)).max()
                    note = f" (error {error:.0e})"
                speedup = baseline_seconds / seconds
                cells.append(
                    f"{format_duration(seconds)} / {format_duration(baseline_seconds)} "
                    f"= **{speedup:.1f}×**{note}"
                )
            print_row(name, f"{steps:,}", *cells)


def benchmark_small_networks():
    job_names = ["simulate", "gradient", "Jacobian", "LM iteration"]
    print_header("Small networks: ours / hand-written JAX", "network", "steps", *job_names)
    compare_with_jax(SMALL_NETWORKS, LENGTHS, job_names)


def benchmark_wide_networks():
    job_names = ["simulate", "gradient"]
    print_header("Wide networks: ours / hand-written JAX", "network", "steps", *job_names)
    compare_with_jax(WIDE_NETWORKS, LENGTHS, job_names)


def benchmark_pyrenn():
    import pyrenn

    print_header("A Levenberg-Marquardt iteration on 1,000 steps", "network", "ours", "pyrenn", "ratio")
    p, y = generate_data(1_000)
    for name, delays in {"NARX 10": {"dIn": [0, 1, 2], "dOut": [1, 2]}, "Elman 10": {"dIntern": [1]}}.items():
        seconds, losses = time_warm_calls(
            build_jobs(*SMALL_NETWORKS[name], p, y)["LM iteration"][0], TIME_LIMIT
        )
        iteration_seconds = seconds / (len(losses) - 1)
        baseline = pyrenn.CreateNN([1, 10, 1], **delays)
        data, baseline = pyrenn.prepare_data(p, y, baseline)
        jacobian_seconds = time_call(lambda baseline=baseline, data=data: pyrenn.RTRL(baseline, data))[0]
        with contextlib.redirect_stdout(io.StringIO()):
            baseline_seconds = (
                time_call(lambda baseline=baseline: pyrenn.train_LM(p, y, baseline, k_max=1))[0]
                - jacobian_seconds
            )
        print_row(
            name,
            format_duration(iteration_seconds),
            format_duration(baseline_seconds),
            f"**{baseline_seconds / iteration_seconds:.0f}×**",
        )


SETUP = """
import jax, numpy as np
from discrete import gradient, jacobian, narx, simulate, train
p = np.random.default_rng(0).standard_normal({steps})
y = np.tanh(np.convolve(p, [0.5, 0.3, 0.2])[: len(p)])
net = narx({delays})
"""
CALLS = ["simulate(net, p)", "gradient(net, p, y)", "jacobian(net, p)", "train(net, p, y, epochs=1)"]


def benchmark_first_calls():
    print_header(
        "First call on 1,000 steps, compilation included", "NARX delays", *(f"`{call}`" for call in CALLS)
    )
    for name, delays in {
        "0 to 2": "2, 2",
        "0, 1 and 5,000": "[0, 1, 5000], [1, 5000]",
        "0 to 30": "30, 30",
    }.items():
        print_row(
            name,
            *(
                format_duration(time_in_new_process(SETUP.format(steps=1_000, delays=delays), call)[0])
                for call in CALLS
            ),
        )


def benchmark_memory():
    print_header("A million samples, NARX 10", "call", "time", "peak memory of the process")
    for call in ["train(net, p, y, epochs=5)", "gradient(net, p, y, method='rtrl')"]:
        seconds, megabytes = time_in_new_process(SETUP.format(steps=1_000_000, delays=""), call)
        print_row(f"`{call}`", format_duration(seconds), f"{megabytes:.0f} MB")


SECTIONS = {
    "small": benchmark_small_networks,
    "wide": benchmark_wide_networks,
    "pyrenn": benchmark_pyrenn,
    "first": benchmark_first_calls,
    "memory": benchmark_memory,
}

if __name__ == "__main__":
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
