"""Gradients of a trajectory's loss, against SciPy, closed forms and plain JAX."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ctrnn
from ctrnn.learning.trajectory import adjoint

ARRAYS = ("weights", "bias", "input_weights", "readout", "tau")
TIMES = np.array([0, 0.4, 0.6, 1.4, 2.0, 2.2, 3.0])


def build_network(seed=0, **options):
    generator = np.random.default_rng(seed)
    arrays = {
        "bias": generator.normal(0, 0.3, 4),
        "tau": generator.uniform(0.5, 2, 4),
        "input_weights": generator.normal(size=(4, 2)),
        "readout": generator.normal(size=(2, 4)),
    }
    return ctrnn.Network.random(4, gain=1.3, seed=seed, **arrays | options)


def build_trials():
    """Return u, y and x0, with missing targets and a trial that ends early."""
    generator = np.random.default_rng(1)
    u, y = generator.normal(size=(2, 3, len(TIMES), 2))
    y[0, 2, 1] = y[1, :3] = y[2, 5:] = u[2, 5:] = np.nan
    return u, y, generator.normal(0, 0.5, (3, 4))


def compute_scipy_loss(net, u, y, x0, method="DOP853"):
    activation = {"tanh": np.tanh, "relu": lambda drive: drive.clip(0)}[net.activation]

    def compute_velocity(time, x, drive):
        if net.form == "rate":
            return (activation(net.weights @ x + drive) - x) / net.tau
        return (net.weights @ activation(x) + drive - x) / net.tau

    total = 0
    for inputs, targets, x in zip(np.nan_to_num(u), y, x0, strict=True):
        for index, target in enumerate(targets):
            if index:
                drive, span = net.bias + net.input_weights @ inputs[index - 1], TIMES[index - 1 : index + 1]
                x = solve_ivp(compute_velocity, span, x, method, args=(drive,), rtol=1e-12, atol=1e-13).y[
                    :, -1
                ]
            total += np.nansum((net.readout @ (x if net.form == "rate" else activation(x)) - target) ** 2)
    return total / (2 * len(u) * len(TIMES))


def flatten_gradient(result):
    return np.concatenate([getattr(result, name).ravel() for name in (*ARRAYS, "x0")])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({}, "DOP853"),
        pytest.param({"form": "activation", "activation": "relu"}, "DOP853", marks=pytest.mark.slow),
        pytest.param({"tau": [1e-6, 1e-4, 1, 2]}, "LSODA", marks=pytest.mark.slow),
    ],
    ids=["smooth", "relu", "stiff"],
)
def test_adjoint_gradient_matches_finite_differences_of_scipy(options, method):
    net, (u, y, x0) = build_network(**options), build_trials()
    result, generator = ctrnn.gradient(net, u, y, times=TIMES, x0=x0), np.random.default_rng(2)
    assert result.loss == pytest.approx(compute_scipy_loss(net, u, y, x0, method), rel=1e-6)
    for name in (*ARRAYS, "x0"):
        value = x0 if name == "x0" else getattr(net, name)
        change = 1e-4 * value * generator.normal(size=value.shape)
        losses = [
            compute_scipy_loss(net, u, y, point, method)
            if name == "x0"
            else compute_scipy_loss(net.replace(**{name: point}), u, y, x0, method)
            for point in (value + change, value - change)
        ]
        assert np.vdot(getattr(result, name), change) == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-4)


def test_bptt_converges_to_the_adjoint_at_first_order():
    net, (u, y, x0) = build_network(), build_trials()
    expected = flatten_gradient(ctrnn.gradient(net, u, y, times=TIMES, x0=x0))
    results = [ctrnn.gradient(net, u, y, times=TIMES, x0=x0, dt=dt) for dt in (0.01, 0.001)]
    coarse, fine = (compute_relative_error(flatten_gradient(result), expected) for result in results)
    assert coarse / fine == pytest.approx(10, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["rate", "activation"])
def test_bptt_equals_the_gradient_of_the_discretized_map_and_of_a_plain_loop(form):
    net, (u, y, x0) = build_network(form=form), build_trials()

    def compute_loss(arrays):
        x, total = x0, 0
        for index in range(16):
            row = np.searchsorted(TIMES, 0.2 * index + 1e-9) - 1
            rates = x if form == "rate" else jnp.tanh(x)
            if np.isclose(TIMES[row], 0.2 * index):
                errors = rates @ arrays["readout"].T - np.nan_to_num(y[:, row])
                total += jnp.sum(~np.isnan(y[:, row]) * errors**2)
            drive = rates @ arrays["weights"].T + arrays["bias"]
            drive += np.nan_to_num(u[:, row]) @ arrays["input_weights"].T
            x += 0.2 / arrays["tau"] * ((jnp.tanh(drive) if form == "rate" else drive) - x)
        return total / (2 * y.shape[0] * y.shape[1])

    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(compute_loss))({name: getattr(net, name) for name in ARRAYS})
    result = ctrnn.gradient(net, u, y, times=TIMES, x0=x0, dt=0.2)
    of_map = ctrnn.gradient(net.discretize(0.2), u, y, times=TIMES, x0=x0)
    for name in ARRAYS:
        np.testing.assert_allclose(getattr(result, name), expected[name], atol=1e-12)
        np.testing.assert_allclose(of_map.parameters[name], expected[name], atol=1e-12)
    np.testing.assert_allclose(of_map.x0, result.x0, atol=1e-12)


@pytest.mark.parametrize("starts_at_equilibrium", [False, True])
def test_loss_at_a_late_time_gives_almeidas_gradient(starts_at_equilibrium):
    net, (u, y, _) = build_network(), build_trials()
    net, times = net.replace(weights=0.4 * net.weights), 40 * TIMES
    expected = ctrnn.gradient(net, u[:, 0], y[:, 3], tol=1e-12)
    targets = np.full_like(y, np.nan)
    targets[:, -1] = y[:, 3]
    x0 = expected.relaxation.x * starts_at_equilibrium
    result = ctrnn.gradient(net, u[:, [0] * len(times)], targets, times=times, x0=x0)
    for name in ARRAYS[:-1]:
        assert compute_relative_error(len(times) * getattr(result, name), getattr(expected, name)) < 1e-6
    assert abs(result.tau).max() < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("dt", [None, 0.15])
def test_trials_with_their_own_times_match_separate_calls(dt):
    net, (u, y, x0) = build_network(), build_trials()
    times = TIMES * np.array([[1], [0.37], [2.1]]) + 5
    result = ctrnn.gradient(net, u, y, times=times, x0=x0, dt=dt)
    for index in range(3):  # three copies, to reuse the kernels
        rows = [index] * 3
        single = ctrnn.gradient(net, u[rows], y[rows], times=times[index], x0=x0[rows], dt=dt)
        np.testing.assert_allclose(result.x0[index], single.x0[0], rtol=1e-9)


def compute_driven_velocity(x, u, parameters):
    rate, amplitude = parameters
    return jnp.array([-rate * x[0] + amplitude * jnp.cos(40 * x[1]), 1.0])


@pytest.mark.slow
def test_adjoint_resolves_a_term_whose_parameter_is_zero():
    field = ctrnn.VectorField(compute_driven_velocity, 2, parameters=(0.0, 0.0), output=lambda x, u, p: x[0])
    result = ctrnn.gradient(field, None, [np.nan, 1], times=[0, 3])
    assert result.parameters[1] == pytest.approx(-np.sin(120) / 40 / 2, rel=1e-6)


@pytest.mark.slow
def test_adjoint_is_independent_of_the_units_of_state_and_time():
    field = ctrnn.VectorField(lambda x, u, p: -p["rate"] * x**2, 1, parameters={"rate": 1.0})
    for state_unit, time_unit in [(1, 1), (1e-9, 1e6), (1e8, 1e-7)]:
        rate = 1 / (state_unit * time_unit)
        scaled = field.replace(parameters={"rate": rate})
        result = ctrnn.gradient(scaled, None, [np.nan, 0], times=[0, 9 * time_unit], x0=state_unit)
        # x = x0 / (1 + rate x0 t) = x0 / 10, and the loss is x² / 4.
        assert result.parameters["rate"] * rate / state_unit**2 == pytest.approx(-0.0045, rel=1e-6)
        assert result.x0[0] / state_unit == pytest.approx(0.0005, rel=1e-6)


def compute_robertson_velocity(x, u, rates):
    first, second, third = rates * jnp.array([x[0], x[1] ** 2, x[1] * x[2]])
    return jnp.array([third - first, first - second - third, second])


@pytest.mark.slow
def test_verify_accepts_the_adjoint_of_robertsons_stiff_reaction():
    field = ctrnn.VectorField(
        lambda x, u, logs: compute_robertson_velocity(x, u, jnp.exp(logs)),
        3,
        parameters=np.log([0.04, 3e7, 1e4]),
    )
    result = ctrnn.verify(field, None, np.full((3, 3), 0.3), times=[0, 1, 100], x0=[0.9, 1e-5, 0.1])
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize(("dt", "method"), [(None, "adjoint"), (0.15, "bptt")])
def test_verify_checks_a_custom_loss(dt, method):
    net, (u, y, x0) = build_network(), build_trials()
    options = {"times": TIMES, "x0": x0, "dt": dt}
    result = ctrnn.verify(net, u, y, loss=lambda output, target: jnp.cosh(output - target).sum(), **options)
    assert result.ok
    assert list(result.errors) == [method]
    # stop_gradient makes the gradient disagree with the loss.
    inconsistent = lambda output, target: jnp.sum(output * jax.lax.stop_gradient(output))  # noqa: E731
    assert not ctrnn.verify(net, u, y, loss=inconsistent, **options).ok


@pytest.mark.parametrize("count", [1, 2, 33, 5000])
def test_checkpoints_reverse_the_segments_with_logarithmic_memory(count):
    class Checkpoint:
        def __init__(self, index):
            self.index = index
            alive.add(self)

    def advance(checkpoint):
        sizes.append(len(alive))
        return Checkpoint(checkpoint.index + 1), checkpoint.index, checkpoint.index == count - 1

    alive, sizes = weakref.WeakSet(), []
    gc.collect()
    assert list(adjoint.iterate_in_reverse(advance, Checkpoint(0))) == list(reversed(range(count)))
    depth = 1 + np.log(count) / np.log(adjoint.MAX_CHECKPOINTS / 2)
    assert max(sizes) <= (adjoint.MAX_CHECKPOINTS + 2) * depth
    assert len(sizes) <= count * (depth + 1)


@pytest.mark.parametrize("dt", [None, pytest.param(0.01, marks=pytest.mark.slow)])
def test_divergence_raises_an_error(dt):
    net, (u, y, x0) = build_network(), build_trials()
    if dt is None:
        net = ctrnn.VectorField(lambda x, u, p: p * x**2, 2, input_size=2, parameters=1.0)
        x0 = [[0, 0], [1, 1], [0, 0]]
    else:
        net = net.replace(tau=1e-5)
    with pytest.raises(
        ctrnn.ConvergenceError, match="pattern 1 grew without bound" if dt is None else "smaller dt"
    ):
        ctrnn.gradient(net, u, y, times=TIMES, x0=x0, dt=dt)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"u": np.zeros((3, 6, 2))}, r"u must have shape \(K, 7, 2\).* got shape \(3, 6, 2\)"),
        ({"y": np.zeros((3, 7, 3))}, r"y must have shape \(K, 7, 2\).* got shape \(3, 7, 3\)"),
        ({"y": np.zeros((2, 7, 2))}, "u has 3, y has 2"),
        ({"y": np.full((3, 7, 2), np.nan)}, "all of its 42 entries are NaN"),
        ({"y": np.zeros((3, 7, 2))}, "trial 2 has NaN in row 5"),
        ({"times": TIMES[::-1]}, "times must be strictly increasing"),
        ({"times": [1.0]}, r"times must have shape .* got shape \(1,\)"),
        ({"dt": -1}, "dt must be greater than 0"),
        ({"dt": 1e-12}, "dt = 1e-12 needs"),
        ({"dt": 0.1, "solver": "stiff"}, "solver cannot be used with Euler steps"),
        ({"method": "direct", "max_time": 3}, "method, max_time cannot be used with times"),
        ({"net": build_network().discretize(0.4)}, "multiples of the Map's dt = 0.4.* got 0.6"),
    ],
)
def test_invalid_argument_is_named(changes, message):
    u, y, x0 = build_trials()
    with pytest.raises(ValueError, match=message):
        ctrnn.gradient(**{"net": build_network(), "u": u, "y": y, "x0": x0, "times": TIMES} | changes)
