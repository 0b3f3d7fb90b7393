"""A system linearised at a state: its stability, and a network's adjoint system."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import format_value
from ctrnn.core.status import Status
from ctrnn.core.validation import get_batch_size
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.linalg.eigenvalues import compute_eigenvalues, is_graded
from ctrnn.spectrum import classification
from ctrnn.spectrum.kinks import find_kinks
from ctrnn.spectrum.states import Classification, classify_state
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network import Network, validate_network
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_residual
from ctrnn.systems.system import System, bind_concrete_input, validate_concrete_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BLOCK_ENTRIES = 2**22  # of the matrices that are held at once for a batch's eigenvalues: 32 MB
_EQUILIBRIUM_RESIDUAL = 1e-3  # accepts an equilibrium that was typed in to four digits
_MIN_RELATIVE_FREQUENCY = 1e-6  # rounding gives a double real eigenvalue an imaginary part of sqrt(eps)
_MARGINAL_HORIZON = 1e4  # in units of max(tau): how long the transient gain of a marginal state is followed


class Stability:
    """The behaviour of small perturbations of a state. Each field is computed on first use.

    For a batch every field has a leading axis K, and indexing gives one state's result. On a kink the
    matrices and eigenvalues are those of the least stable side.

    Attributes:
        residual: The largest |tau dx/dt|, relative to its variable's scale. It is near zero at an
            equilibrium.
    """

    def __init__(
        self,
        flow: DynamicalSystem,
        coefficients: Array,
        factors: tuple[Array, Array] | None = None,
        residual: Array = 0.0,
        states: Array | None = None,
    ) -> None:
        # `factors` is (U, V) where a network has W = U Vᵀ. Without `states`, kinks are ignored.
        self._flow, self._smooth_coefficients = flow, coefficients
        self._factors, self._states = factors, states
        self.residual = residual

    @classmethod
    def from_states(cls, flow: DynamicalSystem, x: Array, factors: Any = None) -> "Stability":
        """Return the result for validated states of a flow."""
        coefficients = flow.compute_coefficients(x)
        with np.errstate(invalid="ignore"):
            product = flow.build_linearization(coefficients).multiply_vectors(np.ones(x.shape))
        if not np.isfinite(product).all():
            name = "the activation" if isinstance(flow, NetworkFlow) else "function"
            raise ValueError(f"{name} has no finite slope at this x, so there is no linearisation")
        floor = flow.compute_scale_floor(np.zeros(x.shape))
        return cls(flow, coefficients, factors, compute_relative_residual(flow, x, floor), x)

    def __getitem__(self, index: Any) -> "Stability":
        if not self._is_batch:
            raise TypeError("this Stability describes one state, not a batch")
        states = None if self._states is None else self._states[index]
        coefficients = self._smooth_coefficients[index]
        part = Stability(self._select_flow(index), coefficients, self._factors, self.residual[index], states)
        if "_operator_eigenvalues" in vars(self):
            part._operator_eigenvalues = self._operator_eigenvalues[index]
        return part

    @property
    def _is_batch(self) -> bool:
        return self._smooth_coefficients.ndim > 1

    def _select_flow(self, index: Any) -> DynamicalSystem:
        return self._flow.select_patterns(index) if self._flow.constant.ndim > 1 else self._flow

    @cached_property
    def _kinks(self) -> dict[tuple[int, ...], Classification]:
        if (states := self._states) is None:
            return {}
        floor = self._flow.compute_scale_floor(np.zeros(states.shape))
        indices = map(tuple, np.argwhere(find_kinks(self._flow, states, floor)))
        return {
            index: classify_state(self._select_flow(index), states[index], floor[index]) for index in indices
        }

    def _override_at_kinks(self, values: Array, field: str) -> Array:
        values = np.array(values)
        for index, result in self._kinks.items():
            values[index] = getattr(result, field)
        return values[()]

    @cached_property
    def _coefficients(self) -> Array:
        return self._override_at_kinks(self._smooth_coefficients, "coefficients")

    @property
    def slopes(self) -> Array:
        """The diagonal of D, for a network."""
        if not isinstance(self._flow, NetworkFlow):
            raise AttributeError("only the Stability of a Network has slopes: use jacobian")
        return self._coefficients

    @cached_property
    def L(self) -> Array:
        """I - D W for a network, -T·jacobian for a vector field, and I - jacobian for a map."""
        flow = self._flow.replace_fields(form="rate") if isinstance(self._flow, NetworkFlow) else self._flow
        return flow.build_linearization(self._coefficients).build_matrix()

    @cached_property
    def jacobian(self) -> Array:
        """The Jacobian of dx/dt, or for a map of the next state, with respect to x."""
        matrix = self._flow.build_linearization(self._coefficients).build_matrix()
        return (
            np.eye(matrix.shape[-1]) - matrix if self._flow.is_discrete else -matrix / self._flow.tau[:, None]
        )

    @cached_property
    def _operator_eigenvalues(self) -> Array:
        """The eigenvalues of T⁻¹L, least stable first."""
        rows = np.atleast_2d(self._coefficients)
        count = max(_MAX_BLOCK_ENTRIES // rows.shape[1] ** 2, 1)
        blocks = [slice(start, start + count) for start in range(0, len(rows), count)]
        spectra = [_compute_spectra(self._select_flow(block), rows[block], self._factors) for block in blocks]
        eigenvalues = np.concatenate(spectra).reshape(self._coefficients.shape)
        if not self._flow.is_discrete:
            return eigenvalues
        order = np.argsort(classification.convert_to_decay_rates(self._flow, eigenvalues), axis=-1)
        return np.take_along_axis(eigenvalues, order, axis=-1)

    @property
    def eigenvalues(self) -> Array:
        """The decay rates λ by increasing real part: a mode evolves as exp(-λt).

        They are the eigenvalues of T⁻¹L, and so have the opposite sign to the Jacobian's. For a map they are
        -log(jacobian_eigenvalues) / dt.
        """
        return classification.convert_to_decay_rates(self._flow, self._operator_eigenvalues)

    @property
    def jacobian_eigenvalues(self) -> Array:
        """The eigenvalues of `jacobian`, least stable first. For a map they are its multipliers."""
        if self._flow.is_discrete:
            return 1 - self._flow.tau[0] * self._operator_eigenvalues
        return -self._operator_eigenvalues

    @cached_property
    def _matrix_scale(self) -> Array:
        if not isinstance(self._flow, NetworkFlow):
            return classification.compute_matrix_scale(self.L)
        # An upper bound, which needs no matrix for each state.
        return 2 + (abs(self.slopes) * abs(self._flow.weights.build_matrix()).max(axis=1)).max(axis=-1)

    @cached_property
    def status(self) -> Any:
        """Status.STABLE, UNSTABLE or MARGINAL, by the rule that `relax` uses."""
        codes = classification.classify_decay_rates(self.eigenvalues, self._flow.tau, self._matrix_scale)
        codes = self._override_at_kinks(codes, "status")
        return codes if codes.ndim else Status(int(codes))

    @property
    def stable(self) -> Any:
        """Whether an equilibrium here attracts."""
        return self.status == Status.STABLE

    @property
    def margin(self) -> Array:
        """The smallest decay rate, or for a map 1 minus the largest modulus. Positive is stable."""
        if self._flow.is_discrete:
            return 1 - abs(self.jacobian_eigenvalues).max(axis=-1)
        return self.eigenvalues.real.min(axis=-1)

    @property
    def unstable_directions(self) -> Any:
        """The number of modes that grow."""
        signs = classification.compute_decay_signs(self.eigenvalues, self._flow.tau, self._matrix_scale)
        counts = (signs < 0).sum(axis=-1)
        return counts if counts.ndim else int(counts)

    @property
    def kind(self) -> Any:
        """If stable "node" or "spiral" (some mode rotates), otherwise "saddle", "source" or "marginal"."""
        eigenvalues, unstable_count = self._operator_eigenvalues, np.asarray(self.unstable_directions)
        rotates = (abs(eigenvalues.imag) > _MIN_RELATIVE_FREQUENCY * abs(eigenvalues)).any(axis=-1)
        cases = [
            self.stable & rotates,
            self.stable,
            unstable_count == len(self._flow.tau),
            unstable_count > 0,
        ]
        kinds = np.select(cases, ["spiral", "node", "source", "saddle"], "marginal")
        return kinds if kinds.ndim else str(kinds)

    @property
    def max_euler_step(self) -> Array:
        """The step below which Euler's method keeps this point stable. Zero if unstable, NaN for a map."""
        steps = np.where(self.stable, classification.compute_max_euler_step(self.eigenvalues), 0.0)
        return self._override_at_kinks(steps, "max_euler_step") * (np.nan if self._flow.is_discrete else 1)

    def _map_states(self, compute: Callable[["Stability"], Any]) -> Array:
        if not self._is_batch:
            return compute(self)
        return np.array([compute(self[index]) for index in range(len(self._smooth_coefficients))])

    @cached_property
    def transient_gain(self) -> Array:
        """The largest factor by which the 2-norm of a perturbation can grow. Infinite if unstable."""
        from ctrnn.spectrum.growth import compute_peak_gain

        def compute_gain(single: Stability) -> float:
            if single.status == Status.UNSTABLE:
                return np.inf
            horizon = np.inf if single.stable else _MARGINAL_HORIZON * self._flow.tau.max()
            return compute_peak_gain(single.jacobian, horizon, self._time_step)

        return self._map_states(compute_gain)

    @property
    def _time_step(self) -> float | None:
        return float(self._flow.tau[0]) if self._flow.is_discrete else None

    @cached_property
    def _modes(self) -> Array:
        from ctrnn.spectrum.modes import compute_eigenvectors

        def compute_modes(single: Stability) -> Array:
            matrix = single._flow.build_linearization(single._coefficients).build_matrix()
            return compute_eigenvectors(matrix, self._flow.tau, single._operator_eigenvalues)

        return self._map_states(compute_modes)

    @property
    def right_modes(self) -> Array:
        """Column k is the unit right eigenvector of `jacobian` for `jacobian_eigenvalues[k]`."""
        return self._modes[..., 0, :, :]

    @property
    def left_modes(self) -> Array:
        """The left eigenvectors. Unless the Jacobian is defective, `left_modes.T @ right_modes` is I."""
        return self._modes[..., 1, :, :]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the eigenvalues, or a map's multipliers, in the complex plane with the stable region shaded.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.
        """
        return self._plot_spectrum(ax, None)

    def plot_adjoint(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the same as `plot`, with rings at the separately computed eigenvalues of the adjoint system.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.
        """
        return self._plot_spectrum(ax, compute_eigenvalues(self.L.mT, self._flow.tau))

    def _plot_spectrum(self, ax: "Axes | None", adjoint: Array | None) -> "Axes":
        from ctrnn.spectrum.plots import plot_eigenvalues, plot_multipliers

        if (dt := self._time_step) is None:
            return plot_eigenvalues(self.eigenvalues, ax, adjoint)
        return plot_multipliers(self.jacobian_eigenvalues, ax, None if adjoint is None else 1 - dt * adjoint)

    def plot_gain(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the largest growth of a perturbation against time.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.

        Raises:
            ValueError: If this result describes a batch.
        """
        from ctrnn.spectrum.plots import plot_gain

        return plot_gain(self._get_single_jacobian(), float(self.eigenvalues.real.min()), ax, self._time_step)

    def plot_pseudospectra(self, ax: "Axes | None" = None) -> "Axes":
        """Plot where small changes of the Jacobian can move the eigenvalues.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.

        Raises:
            ValueError: If this result describes a batch.
        """
        from ctrnn.spectrum.plots import plot_pseudospectra

        jacobian = self._get_single_jacobian()
        if self._flow.is_discrete:
            return plot_pseudospectra(jacobian, self.jacobian_eigenvalues, self.plot(ax))
        return plot_pseudospectra(-jacobian, self.eigenvalues, self.plot(ax))

    def _get_single_jacobian(self) -> Array:
        if self._is_batch:
            raise ValueError("this figure shows one state: index the batch first, as in result[0]")
        return self.jacobian

    def __repr__(self) -> str:
        nonequilibrium_count = np.count_nonzero(self.residual > _EQUILIBRIUM_RESIDUAL)
        if self._is_batch:
            text = f"{np.count_nonzero(self.stable)} of {len(self._smooth_coefficients)} states stable"
            warning = f"{nonequilibrium_count} not at an equilibrium for this u"
        else:
            margin = format_value(self.margin)
            text = f"kind={self.kind!r}, margin={margin}, unstable_directions={self.unstable_directions}"
            warning = f"x is not an equilibrium for this u: residual={format_value(self.residual)}"
        return f"Stability({text}; {warning})" if nonequilibrium_count else f"Stability({text})"


def _compute_spectra(flow: DynamicalSystem, coefficients: Array, factors: Any) -> Array:
    """Return the eigenvalues of T⁻¹L for each row, using a network's low rank or symmetry."""
    tau = flow.tau
    if isinstance(flow, NetworkFlow):
        if factors is not None and np.ptp(tau) == 0:
            left, right = factors
            loop_gains = np.zeros(coefficients.shape, complex)
            loop_gains[:, : left.shape[1]] = np.linalg.eigvals(right.T @ (coefficients[:, :, None] * left))
            return np.sort((1 - loop_gains) / tau)
        weights, flow = flow.weights.build_matrix(), flow.replace_fields(form="rate")
        if coefficients.min() >= 0 and not is_graded(tau) and np.array_equal(weights, weights.T):
            roots = np.sqrt(coefficients / tau)
            symmetric = np.diag(1 / tau) - roots[:, :, None] * weights * roots[:, None]
            return guard_linear_algebra(np.linalg.eigvalsh)(symmetric) + 0j
    return compute_eigenvalues(flow.build_linearization(coefficients).build_matrix(), tau)


def stability(net: System, x: Any, *, u: Any = None) -> Stability:
    """Linearise a system at x. The status describes an equilibrium only if x is one.

    Args:
        net: A `Network`, `VectorField` or `Map`.
        x: The state, of shape (N,) or (K, N).
        u: The constant input, of shape (inputs,) or (K, inputs). Default: zero.

    Returns:
        The linearisation, whose fields are computed on first use.

    Raises:
        ValueError: If an argument is traced or has the wrong shape, or there is no finite derivative at x.
    """
    flow, x = bind_concrete_input(net, u), validate_concrete_states(net, x, "x")
    if batch_size := get_batch_size(x=x, u=flow.constant):
        x = np.broadcast_to(x, (batch_size, net.size))
    return Stability.from_states(flow, x)


def adjoint(net: Network, x: Any, *, u: Any = None) -> Network:
    """Build the adjoint system T dv/dt = -v + Wᵀ D v + eps at one state.

    Args:
        net: The network.
        x: The state, of shape (N,).
        u: The constant input, of shape (inputs,). Default: zero.

    Returns:
        A linear network whose input is y - output and whose state is v.

    Raises:
        ValueError: If `net` is not a `Network`, or x or u is a batch.
    """
    flow = bind_concrete_input(validate_network(net), u, allow_batch=False)
    x = validate_concrete_states(net, x, "x")
    if x.ndim != 1:
        raise ValueError(f"x must be one state of shape ({net.size},); got {x.shape}")
    return Network(
        flow.weights.build_matrix().T * flow.compute_coefficients(x),
        tau=net.tau,
        activation="linear",
        inputs=net.outputs,
        input_weights=None if net.readout is None else net.readout.T,
    )
