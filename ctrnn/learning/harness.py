"""Verification of gradients by finite differences along random directions.

Each array of parameters is probed along a few directions that move all of its entries, so the cost does not
grow with its size and a single wrong entry still shows. Along a direction, central differences with
geometrically shrinking steps are combined by Richardson extrapolation. The step at which successive estimates
agree best gives the derivative and its uncertainty (Ridders, 1982). Every comparison is relative.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.validation import validate_array, validate_count

TOLERANCE = 1e-6
NOISY_TOLERANCE = 1e-3  # the largest error accepted where noise explains it
_UNCERTAINTY_FACTOR = 10  # times the estimated uncertainty
_DIRECTION_COUNT = 3
_MAX_GROUPS = 8  # further arrays share the directions of these
_FIRST_STEP, _STEP_RATIO, _MAX_STEP_COUNT = 2.0**-9, 4, 20
_TARGET_UNCERTAINTY = 1e-8  # relative: far enough below TOLERANCE to stop shrinking the step
_MIN_PARAMETER_SCALE = 0.1  # smaller parameters are also tried with a step relative to 1


@pytree_dataclass
class GradientCheck:
    """The result of `check_gradient`.

    Attributes:
        ok: Whether the gradient agrees with the finite differences.
        error: The largest relative error.
        evaluations: The number of evaluations of the function.
    """

    ok: bool
    error: float
    evaluations: int


@pytree_dataclass
class Verification:
    """The result of `verify`.

    Attributes:
        ok: Whether the gradient of every method agrees with the finite differences.
        errors: The largest relative error of each method, by name.
    """

    ok: bool
    errors: dict[str, float]


class _Slope(NamedTuple):
    value: float
    uncertainty: float
    secant: float  # the steeper one-sided slope, which gives a scale even at a stationary point


class _Probe(NamedTuple):
    entries: np.ndarray
    directions: np.ndarray
    slopes: np.ndarray
    uncertainty: float
    secant: float


def check_gradient(
    function: Callable[[Any], Any], parameters: Any, gradient: Any = None, *, seed: int = 0
) -> GradientCheck:
    """Compare the gradient of a scalar function with finite differences, in float64.

    The check passes at a relative error of 1e-6, or of up to 1e-3 where noise in the function explains it. A
    gradient that is not finite fails, with an infinite error.

    Args:
        function: Maps `parameters` to one number. It need not be traceable if `gradient` is given.
        parameters: Any pytree of numbers.
        gradient: A pytree like `parameters`. Default: the result of `jax.grad`.
        seed: The seed of the random directions. Default 0.

    Returns:
        Whether the check passed, the largest relative error, and the number of evaluations.

    Raises:
        ValueError: If the pytrees differ, or `function` does not return one real number.
    """
    flattened = _FlattenedFunction(function, parameters)
    if gradient is None:
        try:
            with use_float64():
                gradient = jax.grad(function)(flattened.unflatten(flattened.point))
        except jax.errors.JAXTypeError as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"JAX cannot differentiate the function, so pass a gradient: {reason}") from None
    gradient_vector = flattened.flatten_gradient(gradient)
    return GradientCheck(
        *_compare_gradient(gradient_vector, flattened.probe_directions(seed)), flattened.evaluations
    )


def verify_gradients(
    function: Callable[[Any], Any], parameters: Any, gradients: Mapping[str, Any], *, seed: int = 0
) -> Verification:
    """Check several methods' gradients against one set of finite differences. The function is not traced."""
    flattened = _FlattenedFunction(function, parameters)
    flat = {method: flattened.flatten_gradient(gradient) for method, gradient in gradients.items()}
    probes = flattened.probe_directions(seed)
    comparisons = {
        method: _compare_gradient(gradient_vector, probes) for method, gradient_vector in flat.items()
    }
    errors = {method: error for method, (_, error) in comparisons.items()}
    return Verification(all(ok for ok, _ in comparisons.values()), errors)


class _FlattenedFunction:
    """A function of a pytree, as a function of one vector."""

    def __init__(self, function: Callable[[Any], Any], parameters: Any) -> None:
        if not callable(function):
            raise ValueError(f"function must be callable; got {type(function).__name__}")
        self.structure: Any
        leaves, self.structure = jax.tree.flatten(parameters, is_leaf=_is_list_of_numbers)
        leaves = [validate_array("parameters", leaf) for leaf in leaves]
        if not sum(leaf.size for leaf in leaves):
            raise ValueError("parameters must hold at least one number")
        self.function, self.evaluations = function, 0
        self.shapes = [leaf.shape for leaf in leaves]
        self.ends = np.cumsum([leaf.size for leaf in leaves])[:-1]
        self.point = np.concatenate([leaf.ravel() for leaf in leaves])
        self.value = self.evaluate(self.point)

    def unflatten(self, point: np.ndarray) -> Any:
        parts = np.split(point.copy(), self.ends)
        return self.structure.unflatten(map(np.reshape, parts, self.shapes))

    def flatten_gradient(self, gradient: Any) -> np.ndarray:
        try:
            leaves = [np.asarray(leaf, np.float64) for leaf in self.structure.flatten_up_to(gradient)]
        except (TypeError, ValueError) as error:
            raise ValueError(f"gradient must be a pytree like the parameters: {error}") from None
        if (shapes := [leaf.shape for leaf in leaves]) != self.shapes:
            raise ValueError(f"gradient must have the parameters' shapes {self.shapes}; got {shapes}")
        return np.concatenate([leaf.ravel() for leaf in leaves])

    def evaluate(self, point: np.ndarray) -> float:
        self.evaluations += 1
        with use_float64(), np.errstate(all="ignore"):
            value = np.asarray(self.function(self.unflatten(point)))
        if value.size != 1 or value.dtype.kind not in "fiu":
            raise ValueError(f"function must return one real number; got {value.dtype} {value.shape}")
        return float(value.item())

    def probe_directions(self, seed: int) -> list[_Probe]:
        """Measure the slopes of each array separately, so that a large gradient cannot hide a small one."""
        generator = np.random.default_rng(validate_count("seed", seed, minimum=0))
        arrays = [part for part in np.split(np.arange(self.point.size), self.ends) if part.size]
        probes = []
        for first in range(min(len(arrays), _MAX_GROUPS)):
            entries = np.concatenate(arrays[first::_MAX_GROUPS])
            shape = (min(_DIRECTION_COUNT, entries.size), entries.size)
            directions = generator.choice([-1, 1], shape) * generator.uniform(0.5, 1.5, shape)
            slopes, uncertainty, secant = np.transpose(
                [self.measure_slope(entries, row) for row in directions]
            )
            probes.append(_Probe(entries, directions, slopes, uncertainty.max(), secant.max()))
        return probes

    def measure_slope(self, entries: np.ndarray, direction: np.ndarray) -> _Slope:
        def evaluate_along(step: float) -> float:
            point = self.point.copy()
            point[entries] += step * direction
            return self.evaluate(point)

        size = float(np.abs(self.point[entries]).mean()) or 1.0
        slope = _estimate_derivative(evaluate_along, self.value, _FIRST_STEP * size)
        if size < _MIN_PARAMETER_SCALE and not slope.uncertainty < _TARGET_UNCERTAINTY * slope.secant:
            # The parameters may be small by chance, and steps of their size lost in rounding.
            unit_step_slope = _estimate_derivative(evaluate_along, self.value, _FIRST_STEP)
            return unit_step_slope if unit_step_slope.uncertainty < slope.uncertainty else slope
        return slope


def _estimate_derivative(evaluate_along: Callable[[float], float], value: float, step: float) -> _Slope:
    """Return the derivative at zero of a scalar function, from the step with the least uncertainty."""
    best, best_relative_error = _Slope(math.nan, math.inf, 0.0), math.inf
    central = extrapolated = math.nan
    single_precision = True
    for _ in range(_MAX_STEP_COUNT if math.isfinite(value) else 0):
        values = np.array([evaluate_along(-step), value, evaluate_along(step)])
        values[np.isinf(values)] = math.nan
        single_precision &= bool((np.frexp(values)[0] * 2**24 % 1 == 0).all())
        rounding = (2.0**-24 if single_precision else 2.0**-53) * np.abs(values).max() / step
        secant = np.abs(np.diff(values)).max() / step
        coarser, central = central, (values[2] - values[0]) / (2 * step)
        previous, extrapolated = extrapolated, central + (central - coarser) / (_STEP_RATIO**2 - 1)
        uncertainty = abs(extrapolated - previous) + rounding
        if secant == 0 and (not single_precision or math.isinf(best_relative_error)):
            return _Slope(0.0, rounding, 0.0)  # locally constant
        if secant and (relative_error := uncertainty / secant) < best_relative_error:
            best, best_relative_error = _Slope(extrapolated, uncertainty, secant), relative_error
        if (
            best_relative_error < _TARGET_UNCERTAINTY
            or rounding * _STEP_RATIO > best_relative_error * secant
            or secant == 0
        ):
            break
        step /= _STEP_RATIO
    return best


def _compare_gradient(gradient_vector: np.ndarray, probes: list[_Probe]) -> tuple[bool, float]:
    """Return whether a flattened gradient passes, and its largest relative error."""
    if not np.isfinite(gradient_vector).all() or not all(np.isfinite(probe.slopes).all() for probe in probes):
        return False, math.inf
    sizes = [
        max(np.hypot.reduce(gradient_vector[probe.entries], initial=0), *abs(probe.slopes))
        for probe in probes
    ]
    total_scale = max(*sizes, *(probe.secant for probe in probes))
    ok, max_error = True, 0.0
    for probe, size in zip(probes, sizes, strict=True):
        if difference := np.abs(probe.directions @ gradient_vector[probe.entries] - probe.slopes).max():
            # The error is relative to this array's gradient, or where noise exceeds that, to the total.
            noise = _UNCERTAINTY_FACTOR * probe.uncertainty
            scale = max(size, min(noise / TOLERANCE, total_scale))
            ok &= bool(difference / scale <= np.clip(noise / scale, TOLERANCE, NOISY_TOLERANCE))
            max_error = max(max_error, float(difference / scale))
    return ok, max_error


def _is_list_of_numbers(node: Any) -> bool:
    """Return whether `node` is a nested list of numbers, which counts as one array."""
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(entry, int | float) for entry in node):
        return True
    return all(map(_is_list_of_numbers, node)) and len({np.shape(entry) for entry in node}) == 1
