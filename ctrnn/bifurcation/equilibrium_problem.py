"""The equilibria of a family of systems, as a continuation problem.

The unknowns are y = (a / scale, s), where s is the parameter as a fraction of its span. For a network, a is
the drive and G the residual of the activation form; otherwise a is the state. The test functions are the
sorted decay rates of a flow, or 1 - |μ| for the multipliers μ of a map.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ctrnn.analysis.low_rank import find_low_rank_factors, has_low_rank_spectrum
from ctrnn.analysis.state_space import estimate_state_scale
from ctrnn.bifurcation.families import InputFamily
from ctrnn.bifurcation.predictor_corrector import CORNER_DISTANCE, ContinuationPoint, locate_zero
from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.spectrum import Stability
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System, bind_concrete_input, format_type

# Rates are in units of 1 / max(tau).
_ROUNDING_RATE = 1e-11  # a smaller one counts as zero
_ASYMPTOTIC_RATE = 1e-8  # a rate that falls from this to zero approaches the axis without crossing it
_MAX_CRITICAL_RATE, _MAX_CRITICAL_RESIDUAL = 1e-6, 1e-10  # at a bifurcation that was located accurately
_MIN_FREQUENCY = 1e-5  # rounding gives a double real eigenvalue an imaginary part of about sqrt(eps)
_MIN_TANGENT_CHANGE = 1e-9  # on a branch at a constant parameter, rounding alone reverses the tangent
_DIFFERENCE_STEP = 1e-5  # about eps^(1/3), the optimum for a central difference
_MAX_SMALL_SIZE = 40
_SMALL_RATE_CHANGE, _LARGE_RATE_CHANGE = 1e-3, 0.1  # always accepted in a step; large spectra are dense
_MAX_RELATIVE_RATE_CHANGE = 0.7
_MAX_VARIABLE_STEP = 0.3  # relative to its scale, so that no unit skips the nonlinear range of its activation
_MAX_PARAMETER_STEP = 0.0197  # not a round number, so that steps seldom land on a bifurcation


@dataclasses.dataclass(frozen=True)
class EquilibriumData:
    """What is stored with each point of a branch."""

    x: Array
    stability: Stability


class EquilibriumProblem:
    """G for one family over one span."""

    def __init__(self, family: Callable[[float], System], span: Array, u: Any) -> None:
        self._family, self._span, self._u = family, span, u
        self.get_flow = functools.lru_cache(maxsize=8)(self._build_flow)
        self._reference = reference = bind_concrete_input(self.build_system(0.5), u, allow_batch=False)
        self.size, self.is_discrete = len(reference.tau), reference.is_discrete
        self._variable_scale = estimate_state_scale(reference)
        if isinstance(reference, NetworkFlow):
            flows: list[Any] = [self.get_flow(fraction) for fraction in (0.0, 0.5, 1.0)]
            scales = [flow.drive_scale for flow in flows if flow.constant.any()]
            self._variable_scale = max(scales, default=reference.drive_scale)
        self._scale = 4 * self.size**0.5 * self._variable_scale

    @property
    def step_cost(self) -> float:
        """The cost of a step in approximate nanoseconds. Eigenvalues dominate it unless the rank is low."""
        return 1e6 + self.size**3 / (6 if has_low_rank_spectrum(self._reference) else 2)

    def convert_to_parameter(self, fraction: Array) -> Array:
        """Return p, exactly at both ends of the span."""
        return (1 - fraction) * self._span[0] + fraction * self._span[1]

    def build_system(self, fraction: float) -> System:
        """Return the member of the family at a fraction of the span."""
        with use_float64():
            system = self._family(float(self.convert_to_parameter(fraction)))
        if not isinstance(system, System):
            raise ValueError(
                f"family(p) must return a ctrnn.Network, VectorField or Map; got {format_type(system)}"
            )
        return system

    def _build_flow(self, fraction: float) -> DynamicalSystem:
        family, reference = self._family, self._reference
        system = family.system if isinstance(family, InputFamily) else self.build_system(fraction)
        with use_float64():
            u = system.validate_input(self._u)
            if isinstance(family, InputFamily):
                u = u + family.build_input(float(self.convert_to_parameter(fraction)))
            flow = system.bind_input(u)
        if system.size != self.size:
            raise ValueError(
                f"family(p) must keep its number of variables; got {self.size} and {system.size}"
            )
        if type(flow) is not type(reference) or flow.is_discrete != self.is_discrete:
            raise ValueError("family(p) must return the same class of system for every p")
        # Time constants that were estimated for each member would make G a discontinuous function of p.
        has_explicit_tau = isinstance(flow, NetworkFlow) or flow.is_discrete
        return flow if has_explicit_tau else flow.replace_fields(tau=reference.tau)

    def convert_from_state(self, x: Array, fraction: float) -> Array:
        """Return y for a state."""
        flow = self.get_flow(fraction)
        return np.append(
            (flow.compute_drive(x) if isinstance(flow, NetworkFlow) else x) / self._scale, fraction
        )

    def _split_unknowns(self, y: Array) -> tuple[Array, float]:
        """Return a and s. The family is evaluated only inside the span, and G is extended linearly."""
        return y[:-1] * self._scale, min(max(float(y[-1]), 0.0), 1.0)

    def _get_equation(self, fraction: float) -> DynamicalSystem:
        flow = self.get_flow(fraction)
        return flow.replace_fields(form="activation") if isinstance(flow, NetworkFlow) else flow

    def _differentiate_by_parameter(self, variables: Array, fraction: float) -> Array:
        center = round(fraction, 8)  # so that the last Newton steps reuse the same two members
        low, high = max(center - _DIFFERENCE_STEP, 0.0), min(center + _DIFFERENCE_STEP, 1.0)
        lower, upper = (self._get_equation(end).compute_residual(variables) for end in (low, high))
        return (upper - lower) / (high - low) / self._scale

    def compute_residual(self, y: Array) -> Array:
        """Return G."""
        if not np.isfinite(y).all():
            return y[:-1] * np.nan
        variables, fraction = self._split_unknowns(y)
        residual = self._get_equation(fraction).compute_residual(variables) / self._scale
        if y[-1] == fraction:
            return residual
        return residual + (y[-1] - fraction) * self._differentiate_by_parameter(variables, fraction)

    def build_jacobian(self, y: Array) -> Array:
        """Return the Jacobian of G. Its last column is a finite difference."""
        variables, fraction = self._split_unknowns(y)
        matrix = self._get_equation(fraction).linearize_residual(variables).build_matrix()
        if np.ndim(self._scale):
            matrix = matrix * (self._scale / self._scale[:, None])
        return np.column_stack([-matrix, self._differentiate_by_parameter(variables, fraction)])

    def evaluate_test_functions(self, y: Array) -> tuple[Array, EquilibriumData]:
        """Return the margin of each mode in increasing order, and the state with its stability."""
        x, fraction = self._split_unknowns(y)
        flow = self.get_flow(fraction)
        factors = find_low_rank_factors(flow) if self.size > _MAX_SMALL_SIZE else None
        stability = Stability(flow, self._get_equation(fraction).compute_coefficients(x), factors)
        data = EquilibriumData(
            flow.convert_drive_to_state(x) if isinstance(flow, NetworkFlow) else x, stability
        )
        if self.is_discrete:
            return 1 - abs(stability.jacobian_eigenvalues), data
        return stability.eigenvalues.real * flow.tau.max(), data

    def compute_max_step(self, point: ContinuationPoint) -> float:
        """Return the step that changes neither a variable nor the parameter by more than its limit."""
        magnitudes = np.maximum(self._variable_scale / self._scale, abs(point.y[:-1]) / 2)
        limits = np.append(_MAX_VARIABLE_STEP * magnitudes, _MAX_PARAMETER_STEP)
        return float(1 / (abs(point.tangent) / limits).max())

    def measure_test_change(self, before: ContinuationPoint, after: ContinuationPoint) -> float:
        """Return a number above 1 if an eigenvalue may have crossed the stability boundary twice."""
        atol = _SMALL_RATE_CHANGE if self.size <= _MAX_SMALL_SIZE else _LARGE_RATE_CHANGE
        magnitudes = np.maximum(abs(before.test_values), abs(after.test_values))
        changes = abs(after.test_values - before.test_values)
        return float((changes / (_MAX_RELATIVE_RATE_CHANGE * magnitudes + atol)).max())

    def find_bifurcations(
        self, before: ContinuationPoint, after: ContinuationPoint
    ) -> list[tuple[str, ContinuationPoint]]:
        """Return the kind and the point of each bifurcation between two points, in their order."""
        slopes = before.tangent[-1], after.tangent[-1]
        has_turned = slopes[0] * slopes[1] < 0 and abs(slopes[1] - slopes[0]) > _MIN_TANGENT_CHANGE
        has_crossed = before.determinant * after.determinant < 0
        steady_kind = "fold" if has_turned and not has_crossed else "branch"
        unstable_counts = [int((point.test_values < -_ROUNDING_RATE).sum()) for point in (before, after)]
        bifurcations: list[tuple[str, ContinuationPoint]] = []
        for index in range(*sorted(unstable_counts)):
            smaller, larger = sorted(abs(point.test_values[index]) for point in (before, after))
            if smaller < _ROUNDING_RATE and larger < _ASYMPTOTIC_RATE:
                continue
            point = locate_zero(self, before, after, functools.partial(_get_test_value, index))
            # A complex conjugate, or a double eigenvalue of a symmetric system, gives the same point.
            if all(np.linalg.norm(point.y - other.y) >= CORNER_DISTANCE for _, other in bifurcations):
                bifurcations.append((self._classify_oscillatory_mode(point, index) or steady_kind, point))
        # Along the side branch of a pitchfork, the eigenvalue touches the boundary without crossing it.
        if has_turned and has_crossed and all(kind != "branch" for kind, _ in bifurcations):
            bifurcations.append(("branch", locate_zero(self, before, after, lambda point: point.determinant)))
        return sorted(bifurcations, key=lambda pair: pair[1].y @ before.tangent)

    def _classify_oscillatory_mode(self, point: ContinuationPoint, index: int) -> str | None:
        time_unit = self.get_flow(self._split_unknowns(point.y)[1]).tau.max()
        frequency = abs(point.data.stability.eigenvalues[index].imag) * time_unit
        if frequency <= _MIN_FREQUENCY:
            return None
        if not self.is_discrete:
            return "hopf"
        return "period_doubling" if frequency > np.pi - _MIN_FREQUENCY else "torus"

    def is_accurate_bifurcation(self, point: ContinuationPoint) -> bool:
        """Return whether `point` is an equilibrium with an eigenvalue on the stability boundary."""
        magnitudes = self._variable_scale / self._scale + abs(point.y[:-1])
        residual = (abs(self.compute_residual(point.y)) / magnitudes).max()
        return bool(residual < _MAX_CRITICAL_RESIDUAL and abs(point.test_values).min() < _MAX_CRITICAL_RATE)


def _get_test_value(index: int, point: ContinuationPoint) -> float:
    return point.test_values[index]
