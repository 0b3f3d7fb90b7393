"""A trajectory and a frame of tangent vectors, as one system for the ordinary solvers.

The tangent vectors Y = Q R of a flow obey dY/dt = J Y. The frame Q (N × k) stays orthonormal if

    dQ/dt = J Q - Q B,    dR/dt = B R,

where B is the upper triangular matrix with B + Bᵀ = Qᵀ(J + Jᵀ)Q. The time average of the diagonal of B gives
the k largest Lyapunov exponents without overflow or cancellation (the continuous QR method: Dieci, Russell
and Van Vleck, 1997). For a map, J Q is factorised after every step (Benettin et al., 1980).
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.solvers.driver import solve_eagerly
from ctrnn.solvers.problem import (
    CounterColumn,
    Patterns,
    Problem,
    SolverStatus,
    initialize_progress,
    split_flow,
)
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

SAMPLE_COUNT = 1024  # intervals in each segment
_MIN_STIFF_TAU_RATIO = 300
_MAX_IMPLICIT_SIZE = 400  # unknowns; an implicit step costs their cube
_CALL_OVERHEAD_STEPS = 500
_MAX_UNROLLED_WIDTH = 3  # unrolling speeds up a step, but lengthens compilation


@pytree_dataclass
class Variational(DynamicalSystem):
    """The joint equation of (x, Q, R, log diag R) for one state of `flow`, with time in units of max(tau)."""

    flow: DynamicalSystem
    constant: Array  # unused: `flow` holds the input
    tau: Array  # ones
    tracks_factor: Array  # 1 to integrate R, or 0 on a long run, where it would overflow
    width: int = static_field()

    @property
    def is_discrete(self) -> bool:
        """Whether `flow` is a map."""
        return self.flow.is_discrete

    def compute_residual(self, state: Array) -> Array:
        """Return the time derivative of the joint state, or for a map its increment."""
        if self.is_discrete:
            return self.compute_next_state(state) - state
        x, frame, factor, _ = _unpack_state(state, self.width)
        relative_tau = self.flow.tau / self.flow.tau.max()
        tangents = -self.flow.linearize_residual(x).multiply_vectors(frame) / relative_tau
        projected = _multiply_matrices(frame, tangents.T)
        rates = _take_upper_half(projected + projected.T)
        # Zero on an orthonormal frame. Without this term, errors would grow along contracting directions.
        defect = _multiply_matrices(frame, frame.T) - jnp.eye(self.width)
        coupling = _multiply_matrices(defect, rates)
        correction = _take_upper_half(defect - coupling - coupling.T)
        return _pack_state(
            self.flow.compute_residual(x) / relative_tau,
            tangents - _multiply_matrices((rates + correction).T, frame),
            self.tracks_factor * _multiply_matrices(rates, factor),
            jnp.diag(rates),
        )

    def compute_next_state(self, state: Array) -> Array:
        """Return the joint state after one step of a map."""
        x, frame, factor, log_growth = _unpack_state(state, self.width)
        frame, step_factor = _factorize_qr(frame - self.flow.linearize_residual(x).multiply_vectors(frame))
        diagonal = jnp.diag(step_factor)
        signs = jnp.where(diagonal < 0, -1, 1)[:, None]
        return _pack_state(
            self.flow.compute_next_state(x),
            signs * frame,
            jnp.where(self.tracks_factor > 0, _multiply_matrices(signs * step_factor, factor), factor),
            log_growth + jnp.log(abs(diagonal).clip(np.finfo(float).tiny)),
        )


def _multiply_matrices(left: Array, right: Array) -> Array:
    """Return a small matrix product in elementwise operations, which XLA fuses with their neighbours."""
    return (left[:, :, None] * right).sum(axis=1)


def _factorize_qr(rows: Array) -> tuple[Array, Array]:
    """Return Qᵀ and R with Q R = `rows`ᵀ, by Householder reflections. A fused loop cannot call LAPACK."""
    (width, size), unroll = rows.shape, len(rows) <= _MAX_UNROLLED_WIDTH

    def reflect_rows(rows: Array, normal: Array) -> tuple[Array, None]:
        return rows - 2 * (rows * normal).sum(axis=1, keepdims=True) * normal, None

    def eliminate_row(rows: Array, index: Array) -> tuple[Array, Array]:
        tail = jnp.where(jnp.arange(size) >= index, rows[index], 0)
        normal = tail + (jnp.arange(size) == index) * jnp.copysign(jnp.linalg.norm(tail), tail[index])
        normal /= jnp.linalg.norm(normal).clip(np.finfo(float).tiny ** 0.5)
        return reflect_rows(rows, normal)[0], normal

    rows, normals = jax.lax.scan(eliminate_row, rows, np.arange(width), unroll=unroll)
    frame = jax.lax.scan(reflect_rows, jnp.eye(width, size), normals, reverse=True, unroll=unroll)[0]
    return frame, jnp.triu(rows[:, :width].T)


def _take_upper_half(symmetric: Array) -> Array:
    """Return the upper triangular B with B + Bᵀ = `symmetric`."""
    size = len(symmetric)
    return symmetric * (np.triu(np.ones((size, size))) - np.eye(size) / 2)


def _pack_state(*parts: Array) -> Array:
    return jnp.concatenate([part.ravel() for part in parts])


def _unpack_state(state: Array, width: int) -> tuple[Array, Array, Array, Array]:
    """Split the last axis into x, Qᵀ, R and log diag R."""
    size, batch_shape = (state.shape[-1] - width * (width + 1)) // (1 + width), state.shape[:-1]
    frame = state[..., size : size * (1 + width)].reshape(*batch_shape, width, size)
    factor = state[..., size * (1 + width) : -width].reshape(*batch_shape, width, width)
    return state[..., :size], frame, factor, state[..., -width:]


@dataclasses.dataclass(frozen=True)
class OrbitSegment:
    """x and log diag R at evenly spaced `times`, in units of max(tau), with the final Qᵀ and R."""

    times: Array
    x: Array
    log_growth: Array
    frame: Array
    factor: Array

    @property
    def extent(self) -> float:
        """The largest range of a variable."""
        return np.ptp(self.x, axis=0).max()

    def count_oscillations(self) -> float:
        """Return half the number of times that the variable with the largest variance crosses its mean."""
        values = self.x[:, self.x.std(axis=0).argmax()]
        return np.count_nonzero(np.diff(values > values.mean())) / 2


class VariationalIntegrator:
    """Integrates segments of one flow with `width` tangent vectors, until its operations are spent."""

    def __init__(self, flow: DynamicalSystem, width: int, max_operations: float, scale: float) -> None:
        self.flow, self.width, self.remaining_operations, self.scale = flow, width, max_operations, scale
        size = len(flow.tau)
        joint_size = size * (1 + width) + width * (width + 1)
        self._step_cost = 4000 + 6 * (size**2 * (4 + width) / 10 + 4 * joint_size * width)
        self._solver = "explicit"
        if flow.is_discrete:
            self._step_cost /= 4  # one evaluation and a factorisation, in place of six evaluations
        elif joint_size <= _MAX_IMPLICIT_SIZE and flow.tau.max() > _MIN_STIFF_TAU_RATIO * flow.tau.min():
            self._solver = "rodas5p"
            self._step_cost += 20 * joint_size**2 + joint_size**3 / 10
        elif joint_size <= _MAX_IMPLICIT_SIZE and not isinstance(flow, NetworkFlow):
            self._solver = "auto"  # estimated time constants may not show stiffness

    def compute_velocity(self, x: Array) -> Array:
        """Return dx/dt with time in units of max(tau)."""
        return self.flow.compute_velocity(x) * self.flow.tau.max()

    def integrate_segment(
        self, x: Array, frame: Array, duration: float, tolerance: float, *, track_factor: bool
    ) -> OrbitSegment | None:
        """Integrate from x. Return None if the operations run out or the state overflows.

        For a map, `duration` must be an integer below SAMPLE_COUNT or a multiple of it.
        """
        if self.remaining_operations <= 0:
            return None
        times = np.linspace(0, duration, SAMPLE_COUNT + 1)
        start = np.concatenate([x, frame.ravel(), np.eye(self.width).ravel(), np.zeros(self.width)])[None]
        system = Variational(
            self.flow, np.zeros(1), np.ones(start.size), np.float64(track_factor), self.width
        )
        shared, pattern_data = split_flow(system, start.shape)
        max_steps = np.int32(min(self.remaining_operations / self._step_cost + 1, 2**30))
        problem = Problem(shared, np.float64(tolerance), max_steps, times=np.append(times, np.inf))
        atol = np.full(start.shape, float(tolerance))
        atol[:, : len(x)] *= self.scale
        patterns, progress = Patterns(pattern_data, atol, times[-1:]), initialize_progress(start)
        with use_float64():
            run = solve_eagerly(self._solver, problem, patterns, progress, save_count=SAMPLE_COUNT)[0]
        counts = run.progress.counts[0]
        step_count = int(counts[CounterColumn.STEPS] + counts[CounterColumn.REJECTED])
        self.remaining_operations -= self._step_cost * (_CALL_OVERHEAD_STEPS + step_count)
        if counts[CounterColumn.STATUS] != SolverStatus.FINISHED:
            return None
        assert run.states is not None
        states = np.concatenate([start, run.states[0, 1:SAMPLE_COUNT], run.progress.state])
        if self.flow.is_discrete:
            times, rows = np.unique(times.round(), return_index=True)
            states = states[rows]
        path, frames, factors, log_growth = _unpack_state(states, self.width)
        return OrbitSegment(times, path, log_growth, frames[-1], factors[-1])
