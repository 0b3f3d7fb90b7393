"""The equilibrium condition as a root problem g(z) = 0, and damped Newton iteration on it.

For a network with W = U Vᵀ and orthonormal U, the drive at an equilibrium is c + U z, where

    g(z) = Vᵀ f(c + U z) - z.

U is the identity at full rank. Neither the form nor tau matters. For any other system z is the state and g
the residual, both in units of the state scale.
"""

import abc
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.analysis.batches import solve_regularized, split_into_blocks
from ctrnn.analysis.low_rank import compute_leading_factors
from ctrnn.analysis.state_space import (
    estimate_rate_range,
    estimate_state_bounds,
    estimate_state_scale,
    get_user_bounds,
    is_bounded,
)
from ctrnn.core.arrays import Array, pad_rows
from ctrnn.execution.rowwise import map_rows
from ctrnn.linalg.newton import NewtonResult, run_newton
from ctrnn.linalg.solve import solve_linear_system
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.equation_flow import EquationFlow
from ctrnn.systems.network_flow import NetworkFlow

# A triple root, whose error falls by 2/3 in a step, needs 62 steps to reach the tolerance.
_NEWTON_OPTIONS: dict[str, Any] = {"tolerance": 1e-11, "max_steps": 80, "damped": True}
_SHIFT = 1e-14  # regularises a singular L in the compiled iteration
# In a small system the calls into JAX cost more than the arithmetic, so the whole iteration is compiled.
_MAX_COMPILED_SIZE, _MIN_COMPILED_STARTS = 8, 2
_MIN_PADDED_STARTS = 64  # from which `map_rows` always uses the same kernel
_EULER_STEP, _EULER_STEP_COUNT = 0.2, 150  # in units of tau
_MAX_ROOT_ERROR = 1e-13  # of `compute_error`: a few hundred rounding errors
# Far along a drift g is small relative to z, so a root also needs a small residual or a small last step.
_MAX_ROOT_RESIDUAL, _MAX_ROOT_STEP = 1e-10, 1e-8
_DRIVE_DECADES = -1, 6  # of the starts for an unbounded activation, in units of its scale
_STATE_DECADES = -1, 2  # of the starts for a system without `bounds`
_LEADING_DIRECTION_COUNT = 16


class RootProblem(abc.ABC):
    """g and its derivative for batches z of shape (K, size).

    Attributes:
        flow: The system.
        size: The number of unknowns.
        scale: The magnitude of z below which tolerances are absolute.
        step_cost: The cost of one Newton step for one start, in approximate nanoseconds of one core.
        factors: (U, V) for a network of low rank.
    """

    flow: DynamicalSystem
    size: int
    scale: float
    step_cost: float
    factors: tuple[Array, Array] | None = None

    @abc.abstractmethod
    def compute_residual(self, z: Array) -> Array:
        """Return g."""

    @abc.abstractmethod
    def build_matrix(self, z: Array) -> Array:
        """Return minus the Jacobian of g. Its determinant is that of L."""

    @abc.abstractmethod
    def compute_error(self, z: Array) -> Array:
        """Return the largest entry of g, relative to the magnitude of its terms."""

    @abc.abstractmethod
    def convert_to_states(self, z: Array) -> Array:
        """Return the states of the roots z."""

    @abc.abstractmethod
    def convert_from_states(self, x: Array) -> Array:
        """Return the z that is nearest to each state."""

    @abc.abstractmethod
    def draw_starts(self, rng: np.random.Generator, count: int) -> list[Array]:
        """Return at least two batches of `count` random starts, each from another distribution."""

    @abc.abstractmethod
    def is_root(self, result: NewtonResult) -> Array:
        """Return which iterates are roots to working precision."""

    def is_in_search_region(self, z: Array) -> Array:
        """Return which points lie in the region that a search should cover."""
        return np.ones(len(z), bool)

    def split_batch(self, row_count: int) -> list[slice]:
        """Return slices of a batch whose Jacobians fit in memory together."""
        return split_into_blocks(row_count, self.size * len(self.flow.tau))

    def find_roots(self, starts: Array) -> tuple[Array, int]:
        """Return the roots that Newton's method reaches from `starts`, and the total number of steps."""
        roots, step_count = [], 0
        for block in self.split_batch(len(starts)):
            result = self._run_newton(starts[block])
            with np.errstate(all="ignore"):
                roots.append(result.x[self.is_root(result)])
            step_count += int(result.step_count.sum())
        return np.concatenate(roots), step_count

    def _run_newton(self, starts: Array) -> NewtonResult:
        return run_newton(
            lambda z: self.compute_residual(z) / self.scale,
            lambda z, g: self.scale * solve_regularized(self.build_matrix(z), g[..., None])[..., 0],
            starts,
            compute_norm=lambda step, z: (abs(step) / (self.scale + abs(z))).max(axis=1),
            shrink_batch=True,
            **_NEWTON_OPTIONS,
        )

    def take_euler_steps(self, z: Array) -> Array:
        """Follow dz/dt = g towards the attractors, which Newton's method seldom reaches from a distance."""
        for _ in range(_EULER_STEP_COUNT):
            z = z + _EULER_STEP * self.compute_residual(z)
        return z


def _estimate_solve_cost(size: int) -> float:
    return 1000 + 15 * size**2 + size**3 / 40


class NetworkRootProblem(RootProblem):
    """The problem of a network, in as many unknowns as `factors` has columns."""

    flow: NetworkFlow

    def __init__(self, flow: NetworkFlow, factors: tuple[Array, Array] | None = None) -> None:
        self.flow, self.factors, self.scale = flow, factors, flow.drive_scale
        self.right = flow.weights.build_matrix().T if factors is None else factors[1]
        self.size = self.right.shape[1]
        assembly_cost = 0 if factors is None else self.right.size * self.size / 4
        self.step_cost = _estimate_solve_cost(self.size) + 60 * len(self.right) + assembly_cost
        self._activation_form = flow.replace_fields(form="activation")

    def convert_to_drives(self, z: Array) -> Array:
        """Return c + U z."""
        return self.flow.constant + (z if self.factors is None else z @ self.factors[0].T)

    def convert_from_drives(self, drives: Array) -> Array:
        """Return the z that is nearest to each drive."""
        offsets = drives - self.flow.constant
        return offsets if self.factors is None else offsets @ self.factors[0]

    def convert_to_states(self, z: Array) -> Array:
        """Return the states of the roots z."""
        return self.flow.convert_drive_to_state(self.convert_to_drives(z))

    def convert_from_states(self, x: Array) -> Array:
        """Return the z that is nearest to each state's drive."""
        return self.convert_from_drives(self.flow.compute_drive(x))

    def compute_residual(self, z: Array) -> Array:
        """Return g."""
        return self.flow.activation(self.convert_to_drives(z)) @ self.right - z

    def build_matrix(self, z: Array) -> Array:
        """Return Uᵀ L U for the activation form."""
        operator = self._activation_form.linearize_residual(self.convert_to_drives(z))
        if self.factors is None:
            return operator.build_matrix()
        slopes = operator.slopes  # type: ignore[attr-defined]
        return np.eye(self.size) - (self.right.T * slopes[..., None, :]) @ self.factors[0]

    @cached_property
    def _right_magnitudes(self) -> Array:
        return abs(self.right)

    def compute_error(self, z: Array) -> Array:
        """Return the largest entry of g, relative to its terms and to the effect of rounding the drive."""
        drives = self.convert_to_drives(z)
        rates, slopes = self.flow.activation(drives), self.flow.activation.compute_slope(drives)
        terms = (abs(rates) + abs(slopes * self.flow.constant)) @ self._right_magnitudes
        return (abs(rates @ self.right - z) / (self.scale + abs(z) + terms)).max(axis=-1)

    def is_root(self, result: NewtonResult) -> Array:
        """Return which iterates are roots to working precision."""
        max_residual = _MAX_ROOT_RESIDUAL * (self.scale + abs(self.flow.constant).max())
        is_small = abs(self.compute_residual(result.x)).max(axis=1) <= max_residual
        is_accurate = self.compute_error(result.x) <= _MAX_ROOT_ERROR
        return is_accurate & (is_small | (result.step_norm <= _MAX_ROOT_STEP))

    @cached_property
    def _leading_directions(self) -> Array:
        left, _, values = compute_leading_factors(self.flow.weights.build_matrix(), _LEADING_DIRECTION_COUNT)
        return left * (values / (values[0] or 1)) ** 2 * len(left) ** 0.5

    def draw_starts(self, rng: np.random.Generator, count: int) -> list[Array]:
        """Return starts with independent rates, along W's leading singular vectors, and at large drives."""
        flow, (low, high), shape = self.flow, estimate_rate_range(self.flow), (count, len(self.right))
        directions, bounded = self._leading_directions, is_bounded(flow)
        amplitudes = np.exp(rng.uniform(-2.5, 2, (count, 1)))
        # The units of a strongly coupled network are near the ends or the middle of their range.
        levels = rng.integers(0, 3, shape) / 2 + rng.normal(0, 0.1, shape)
        rates = low + (high - low) * levels * (1 if bounded else amplitudes)
        offsets = self.scale * amplitudes * rng.standard_normal((count, directions.shape[1])) @ directions.T
        starts = [rates @ self.right, flow.activation(flow.constant + offsets) @ self.right]
        if not bounded and not flow.activation.is_homogeneous:
            # Where the slope keeps changing, as in a power law, equilibria lie decades apart.
            magnitudes = self.scale * 10 ** rng.uniform(*_DRIVE_DECADES, (count, 1))
            drives = magnitudes * np.exp(rng.normal(0, 0.7, shape))
            drives *= np.where(rng.random(shape) < rng.choice([0, 0.5], (count, 1)), -1, 1)
            starts.append(self.convert_from_drives(drives))
        return starts


class EquationRootProblem(RootProblem):
    """The problem of a vector field or a map."""

    def __init__(self, flow: DynamicalSystem) -> None:
        assert isinstance(flow, EquationFlow)
        self.flow, self.size, self.scale = flow, len(flow.tau), 1.0
        jacobian_cost = self.size * flow.function.program.operation_count
        self.step_cost = _estimate_solve_cost(self.size) + jacobian_cost
        self._units = estimate_state_scale(flow)
        self._low, self._high = np.array(estimate_state_bounds(flow)) / self._units

    def convert_to_states(self, z: Array) -> Array:
        """Return the states."""
        return z * self._units

    def convert_from_states(self, x: Array) -> Array:
        """Return the states in units of their scale."""
        return x / self._units

    def compute_residual(self, z: Array) -> Array:
        """Return g."""
        return self.flow.compute_residual(z * self._units) / self._units

    def build_matrix(self, z: Array) -> Array:
        """Return L in the scaled coordinates."""
        matrices = self.flow.linearize_residual(z * self._units).build_matrix()
        return matrices * (self._units / self._units[:, None])

    def compute_error(self, z: Array) -> Array:
        """Return the largest entry of g, relative to its change under a relative perturbation of z."""
        errors = []
        for block in self.split_batch(len(z)):
            terms = np.einsum("kij,kj->ki", abs(self.build_matrix(z[block])), 1 + abs(z[block]))
            # Outside the box a residual may vanish by underflow, as a Gaussian or a saturated gate does.
            is_underflow = (terms < _MAX_ROOT_RESIDUAL) & ~self._is_in_box(z[block])[:, None]
            terms += self.flow.is_discrete * abs(z[block]) * self._is_in_box(z[block])[:, None]
            ratios = abs(self.compute_residual(z[block])) / terms.clip(np.finfo(float).tiny)
            errors.append(np.where(is_underflow, np.inf, ratios).max(axis=1))
        return np.concatenate(errors)

    def is_root(self, result: NewtonResult) -> Array:
        """Return which iterates are roots. At a multiple root the terms vanish too, so the step decides."""
        residuals = abs(self.compute_residual(result.x)).max(axis=1)
        is_small = residuals <= _MAX_ROOT_RESIDUAL * (1 + abs(result.x).max(axis=1))
        errors = np.where(is_small, self.compute_error(result.x), np.inf)
        has_small_step = (result.step_norm <= _MAX_ROOT_STEP) & np.isfinite(errors)
        return has_small_step | ((errors <= _MAX_ROOT_ERROR) & (residuals <= _MAX_ROOT_RESIDUAL))

    def _run_newton(self, starts: Array) -> NewtonResult:
        if self.size > _MAX_COMPILED_SIZE or len(starts) < _MIN_COMPILED_STARTS:
            return super()._run_newton(starts)
        padded = pad_rows(starts, max(len(starts), _MIN_PADDED_STARTS))
        table = map_rows(_run_traced_newton, (self.flow, self._units), padded)[: len(starts)]
        return NewtonResult(table[:, :-3], table[:, -3], table[:, -2], table[:, -1] > 0)

    def take_euler_steps(self, z: Array) -> Array:
        """Follow dz/dt = g in one compiled loop."""
        return map_rows(_take_traced_euler_steps, self.flow, z * self._units) / self._units

    def _is_in_box(self, z: Array) -> Array:
        return ((z >= self._low - _MAX_ROOT_STEP) & (z <= self._high + _MAX_ROOT_STEP)).all(axis=1)

    def is_in_search_region(self, z: Array) -> Array:
        """Return which points lie within `bounds` or, without them, within the range of the starts."""
        if get_user_bounds(self.flow):
            return self._is_in_box(z)
        return abs(z).max(axis=1) <= 10 ** _STATE_DECADES[1]

    def draw_starts(self, rng: np.random.Generator, count: int) -> list[Array]:
        """Return starts that are uniform in the box, near its faces and centre, and beyond it."""
        shape, width = (count, self.size), self._high - self._low
        # Uniform starts in many dimensions all lie at the same distance from the centre.
        fractions = 0.5 + (rng.beta(0.3, 0.3, shape) - 0.5) * rng.random((count, 1)) ** 0.5
        starts = [self._low + width * rng.random(shape), self._low + width * fractions]
        if not get_user_bounds(self.flow):
            starts.append(10 ** rng.uniform(*_STATE_DECADES, (count, 1)) * rng.uniform(-1, 1, shape))
        return starts


def _run_traced_newton(shared: tuple[DynamicalSystem, Array], start: Array) -> Array:
    """Return the fields of the `NewtonResult` of one start as one vector."""
    flow, units = shared

    def compute_step(z: Array, residual: Array) -> Array:
        return solve_linear_system(flow.linearize_residual(z * units), residual * units, shift=_SHIFT) / units

    result = run_newton(
        lambda z: flow.compute_residual(z * units) / units,
        compute_step,
        start,
        compute_norm=lambda step, z: (abs(step) / (1 + abs(z))).max(),
        **_NEWTON_OPTIONS,
    )
    return jnp.hstack(jax.tree.leaves(result))


def _take_traced_euler_steps(flow: DynamicalSystem, start: Array) -> Array:
    return jax.lax.fori_loop(
        0, _EULER_STEP_COUNT, lambda _, x: x + _EULER_STEP * flow.compute_residual(x), start
    )


def build_root_problem(flow: DynamicalSystem, factors: tuple[Array, Array] | None = None) -> RootProblem:
    """Return the root problem that suits `flow`."""
    return NetworkRootProblem(flow, factors) if isinstance(flow, NetworkFlow) else EquationRootProblem(flow)


def find_nearby_equilibrium(flow: DynamicalSystem, x: Array) -> Array | None:
    """Return the equilibrium that Newton's method reaches from one state, or None."""
    problem = build_root_problem(flow)
    roots = problem.find_roots(problem.convert_from_states(x[None]))[0]
    return problem.convert_to_states(roots)[0] if len(roots) else None
