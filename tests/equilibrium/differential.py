"""Grading the results of `relax` against SciPy's LSODA at a tight tolerance."""

import dataclasses
import functools
import warnings

import numpy as np
from scipy.integrate import odeint
from scipy.special import expit

import ctrnn
from ctrnn import Status
from tests.equilibrium.families import rectify_and_square
from tests.equilibrium.oracle import FUNCTIONS

ACTIVATIONS = FUNCTIONS | {rectify_and_square: lambda a: np.maximum(a, 0) ** 2}
SLOPES = {
    "tanh": lambda a: 1 - np.tanh(a) ** 2,
    "logistic": lambda a: expit(a) * expit(-a),
    "relu": lambda a: 1.0 * (a > 0),
    "softplus": expit,
    "linear": np.ones_like,
    rectify_and_square: lambda a: 2 * np.maximum(a, 0),
}
RTOL = 1e-10
STATIONARY_TOLERANCE = 1e-6  # a weakly damped spiral hovers far above RTOL
# In units of max(tau). The long horizon applies where `relax` and the short run disagree.
SHORT_HORIZON, LONG_HORIZON = 120, 130_000
BOUNDARY_OFFSETS = (1e-2, 1e-4, 1e-6)  # relative to the distance between two starts


@dataclasses.dataclass
class Reference:
    """The status that the integration shows, its last state, and the size of each unit's state."""

    status: Status
    x: np.ndarray
    scale: np.ndarray


def build_equation(net):
    """The velocity and its Jacobian in units of max(tau)."""
    weights, bias, rate = np.array(net.weights), np.array(net.bias), net.tau.max() / net.tau
    function, slope, identity = ACTIVATIONS[net.activation], SLOPES[net.activation], np.eye(net.size)
    if net.form == "rate":
        return (
            lambda x, _=0: (function(weights.dot(x) + bias) - x) * rate,
            lambda x, _=0: (slope(weights @ x + bias)[:, None] * weights - identity) * rate[:, None],
        )
    return (
        lambda x, _=0: (weights.dot(function(x)) + bias - x) * rate,
        lambda x, _=0: (weights * slope(x) - identity) * rate[:, None],
    )


def integrate_reference(net, start, horizon=SHORT_HORIZON, rtol=RTOL):
    scale = np.minimum(abs(net.bias) + 1e-3 * abs(net.bias).max(), 1) if net.bias.any() else np.ones(net.size)
    return integrate_velocity(*build_equation(net), scale, start, horizon, rtol)


def integrate_velocity(velocity, jacobian, scale, start, horizon, rtol):
    """Integrate until the state is stationary, diverges or reaches the horizon, which is OSCILLATING."""
    x, elapsed = np.array(start, float), 0
    while elapsed < horizon:
        duration = min(max(elapsed / 2, 10), 500)
        options = {"rtol": rtol, "atol": rtol * scale / 10, "mxstep": 10**6, "full_output": True}
        with warnings.catch_warnings(action="ignore"):
            path, report = odeint(velocity, x, np.linspace(0, duration, 8), Dfun=jacobian, **options)
        x, elapsed = path[-1], elapsed + duration
        if "successful" not in report["message"] or not abs(x).max() < 1e15:
            return Reference(Status.DIVERGED, x, scale)
        if (np.ptp(path[4:], axis=0) < STATIONARY_TOLERANCE * (scale + abs(x))).all():
            growth_rate = np.linalg.eigvals(jacobian(x)).real.max()
            if growth_rate < -1e-6:
                root = x - np.linalg.solve(jacobian(x), velocity(x))
                if (abs(root - x) < STATIONARY_TOLERANCE * (scale + abs(x))).all():
                    return Reference(Status.STABLE, root, scale)
            elif growth_rate * duration > 30 or (np.ptp(path, axis=0) < 1e-12 * scale).all():
                return Reference(Status.MARGINAL if growth_rate < 1e-6 else Status.UNSTABLE, x, scale)
    return Reference(Status.OSCILLATING, x, scale)


def is_same_answer(net, status, x, reference):
    """Whether the statuses agree, and stable states to six digits or, near zero, to the default `tol`."""
    is_close = True
    if status == reference.status == Status.STABLE:
        rates = reference.x if net.form == "rate" else ACTIVATIONS[net.activation](reference.x)
        terms = np.minimum(np.linalg.norm(net.weights * rates, axis=1), 1)
        is_close = (abs(x - reference.x) <= 1e-6 * (reference.scale + abs(reference.x)) + 1e-8 * terms).all()
    return status == reference.status and is_close


def grade_against_reference(status, x, compute_reference, compute_variants, is_same):
    """Return "right", "wrong", "undecided" or "ill-conditioned".

    A case is ill-conditioned if the reference changes its own result under a tighter tolerance or a relative
    perturbation of 1e-9, as after a chaotic transient. `compute_variants` yields those references.
    """
    if status == Status.UNFINISHED:
        return "undecided"
    if is_same(status, x, compute_reference()):
        return "right"
    horizon = 2000 if status == Status.OSCILLATING else LONG_HORIZON
    reference = compute_reference(horizon)
    if is_same(status, x, reference):
        return "right"
    is_reproducible = all(is_same(other.status, other.x, reference) for other in compute_variants(horizon))
    return "wrong" if is_reproducible else "ill-conditioned"


def grade_answer(net, start, status, x, integrate=integrate_reference):
    """Grade the result for a network. The variants of the reference perturb its start and its bias."""

    def compute_variants(horizon):
        factors = [1, *(1 + 1e-9 * np.random.default_rng(0).standard_normal((2, net.size)))]
        for factor in factors:
            yield integrate_reference(
                net.replace(bias=net.bias * factor), start * factor, horizon, RTOL / 100
            )

    reference, is_same = functools.partial(integrate, net, start), functools.partial(is_same_answer, net)
    return grade_against_reference(status, x, reference, compute_variants, is_same)


def find_boundary_starts(net, starts):
    """Apply `bisect_starts` to a network."""

    def relax(points):
        result = ctrnn.relax(net, x0=points, throw=False)
        return result.status, result.x

    return bisect_starts(relax, starts, 1e-3 * abs(net.bias) + 1e-300)


def bisect_starts(relax, starts, scale):
    """Return starts on both sides of a point where the result of `relax` changes, or None if it does not.

    If that point is not on the true basin boundary, the starts between the two get a wrong result.
    """

    def find_first_change(points):
        status, x = relax(points)
        has_moved = (abs(x - x[0]) > 1e-4 * (abs(x[0]) + scale)).any(axis=1) & (status == Status.STABLE)
        return int((has_moved | (status != status[0])).argmax())

    if not (index := find_first_change(starts)):
        return None
    near, far = starts[0], starts[index]
    direction = far - near
    for _ in range(12):
        points = np.linspace(near, far, 5)
        index = find_first_change(points) or len(points) - 1
        near, far = points[index - 1], points[index]
    return near + np.outer([-1, 1], BOUNDARY_OFFSETS).reshape(-1, 1) * direction
