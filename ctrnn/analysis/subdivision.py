"""The completeness proof for tanh and logistic networks, by interval subdivision of the space of z.

The logistic function is a scaled tanh, so take g(z) = Vᵀ tanh(c + U z) + shift - z. Over a box each unit's
tanh lies in a strip around its secant, s·a + β ± δ. Every root in the box then lies in the enclosure

    Y (Vᵀ(s c + β) + shift) ± |Y Vᵀ| δ,    with Y = (I - Vᵀ S U)⁻¹,

which is the image of the box under the map z + Y g(z), as in Krawczyk's method (1969). A box that is disjoint
from its enclosure has no root. One that contains it has a root (Brouwer), and only one if the map contracts
there. Any other box is intersected with its enclosure and bisected. Every bound is widened by much more than
its rounding error.
"""

import numpy as np

from ctrnn.analysis.batches import solve_regularized
from ctrnn.analysis.root_problems import NetworkRootProblem
from ctrnn.core.arrays import Array
from ctrnn.systems.activations import BuiltinActivation

_MAX_RANK = 12  # the number of boxes grows exponentially with the rank
_ROUNDING_BOUND = 1e-14  # relative: about 50 rounding errors
_SPLIT_FRACTION = 0.4871  # off centre, because symmetric networks have roots at the centre
_MIN_RADIUS = 1e-7  # roots that are closer are merged
_INFLATION, _INFLATION_PADDINGS = 1.02, 1e5  # widen a box, so that a root on its face can be isolated
_MAX_CONTRACTION = 0.9  # proves uniqueness, with a margin for rounding errors
_SUFFICIENT_SHRINKAGE = 0.6  # an enclosure this much smaller than its box gains as much as a bisection
_BATCH_COST = 2e5  # the call overhead of processing any number of boxes
_BATCH_ENTRIES = 32_768  # boxes times units: keeps the arrays in the cache
_TINY = 1e-300  # prevents division by zero


def can_subdivide(problem: NetworkRootProblem) -> bool:
    """Return whether the proof applies, and may finish."""
    return problem.flow.activation.name in ("tanh", "logistic") and problem.size <= _MAX_RANK


class Subdivision:
    """The resumable state of a proof. Boxes are columns, which makes the inner loops long."""

    def __init__(self, problem: NetworkRootProblem) -> None:
        activation, rank = problem.flow.activation, problem.size
        assert isinstance(activation, BuiltinActivation)
        midpoint, amplitude = np.mean(activation.bounds), np.ptp(activation.bounds) / 2
        gain = activation.max_slope / amplitude
        self._left = gain * (np.eye(rank) if problem.factors is None else problem.factors[0])
        self._right = amplitude * problem.right.T
        self._constant = gain * problem.flow.constant[:, None]
        self._shift = midpoint * problem.right.sum(axis=0)[:, None]
        self._outer_products = np.einsum("in,nj->nij", self._right, self._left).reshape(len(self._left), -1)
        radius = abs(self._right).sum(axis=1, keepdims=True)
        self._padding = _ROUNDING_BOUND * (1 + radius + abs(self._shift))
        self._pending = [(self._shift - radius - self._padding, self._shift + radius + self._padding)]
        self._root_estimates, self._unresolved_centers = [np.zeros((0, rank))], [np.zeros((0, rank))]
        self._isolating_boxes = [np.zeros((2, rank, 0))]  # centres and radii
        self._box_cost = 100 * len(self._left) + 40 * rank**2 + 3 * self._outer_products.size

    @property
    def is_finished(self) -> bool:
        """Whether no box is pending."""
        return not self._pending

    @property
    def root_estimates(self) -> Array:
        """For each isolated root, a point from which Newton's method reaches it."""
        return np.concatenate(self._root_estimates)

    @property
    def unresolved_centers(self) -> Array:
        """The centres of the undecided boxes of minimum size, which indicate a degenerate root."""
        return np.concatenate(self._unresolved_centers)

    def is_proof_of(self, roots: Array) -> bool:
        """Return whether `roots` has one point in each isolating box, and no other root can exist."""
        centers, radii = np.concatenate(self._isolating_boxes, axis=-1)
        is_decided = self.is_finished and not len(self.unresolved_centers)
        return is_decided and roots.T.shape == centers.shape and bool((abs(roots.T - centers) <= radii).all())

    def process_boxes(self, max_operations: float) -> None:
        """Process boxes until none is pending or `max_operations`, in units of `step_cost`, is spent."""
        batch_size = max(_BATCH_ENTRIES // len(self._left), 16)
        while self._pending and max_operations > 0:
            low, high = self._pending.pop()
            while self._pending and low.shape[1] < batch_size:
                low, high = (np.hstack(pair) for pair in zip(self._pending.pop(), (low, high), strict=True))
            if low.shape[1] > batch_size:
                self._pending.append((low[:, :-batch_size], high[:, :-batch_size]))
                low, high = low[:, -batch_size:], high[:, -batch_size:]
            max_operations -= _BATCH_COST + low.shape[1] * self._box_cost
            with np.errstate(all="ignore"):  # a singular Y gives an enclosure of NaN, which decides nothing
                self._test_boxes(*self._contract_boxes(*self._contract_boxes(low, high)))

    def _bound_drives(self, center: Array, radius: Array) -> tuple[Array, Array]:
        drive = self._constant + self._left @ center
        drive_radius = abs(self._left) @ radius + _ROUNDING_BOUND * (1 + abs(drive))
        return drive - drive_radius, drive + drive_radius

    def _contract_boxes(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Use only the monotonicity of tanh, which is cheap and works best on wide boxes."""
        min_rate, max_rate = map(np.tanh, self._bound_drives((low + high) / 2, (high - low) / 2))
        center = self._right @ (min_rate + max_rate) / 2 + self._shift
        radius = abs(self._right) @ (max_rate - min_rate) / 2 + self._padding
        low, high = np.maximum(low, center - radius), np.minimum(high, center + radius)
        is_nonempty = (low <= high).all(axis=0)
        return low.compress(is_nonempty, axis=1), high.compress(is_nonempty, axis=1)

    def _test_boxes(self, low: Array, high: Array) -> None:
        rank, center = len(low), (low + high) / 2
        radius = _INFLATION * (high - low) / 2 + _INFLATION_PADDINGS * self._padding
        slope, offset, half_width, slope_error = enclose_tanh(*self._bound_drives(center, radius))
        matrices = np.eye(rank) - (slope.T @ self._outer_products).reshape(-1, rank, rank)
        inverse = solve_regularized(matrices, np.eye(rank))
        image = _multiply_columns(inverse, self._right @ (slope * self._constant + offset) + self._shift)
        sensitivity = abs(inverse.reshape(-1, rank) @ self._right).reshape(-1, rank, len(slope))
        rounding = self._padding * (1 + 0.1 * (abs(image) + abs(center) + radius).max(axis=0))
        image_radius = _multiply_columns(sensitivity, half_width) + _multiply_columns(abs(inverse), rounding)

        drive_radius = abs(self._left) @ radius
        has_root = abs(image - center) + image_radius < radius
        is_contraction = (
            _multiply_columns(sensitivity, slope_error * drive_radius) < _MAX_CONTRACTION * radius
        )
        is_isolating = (has_root & is_contraction).all(axis=0)
        self._root_estimates.append(image.T[is_isolating])
        self._isolating_boxes.append(np.array([center[:, is_isolating], radius[:, is_isolating]]))

        low, high = np.fmax(low, image - image_radius), np.fmin(high, image + image_radius)
        is_undecided = (low <= high).all(axis=0) & ~is_isolating
        is_minimal = (radius <= _MIN_RADIUS + 2 * _INFLATION_PADDINGS * self._padding).all(axis=0)
        is_minimal &= (image_radius > radius / 2).any(axis=0)
        self._unresolved_centers.append(center.T[is_undecided & is_minimal])

        # Split the coordinate that contributes most to the widths of the strips; on ties, the widest.
        contributions = half_width * abs(self._right).sum(axis=0)[:, None] / (drive_radius + _TINY)
        split_scores = (abs(self._left).T @ contributions + 1e-9) * (high - low)
        has_shrunk = (image_radius < _SUFFICIENT_SHRINKAGE * radius).all(axis=0)
        is_pending = is_undecided & ~is_minimal
        if is_pending.any():
            self._queue_boxes(low, high, split_scores, is_pending & has_shrunk, is_pending & ~has_shrunk)

    def _queue_boxes(self, low: Array, high: Array, scores: Array, keep: Array, split: Array) -> None:
        """Queue the boxes in the mask `keep`, and both halves of those in `split`."""
        lower, upper = low[:, split], high[:, split]
        is_split_axis = np.arange(len(low))[:, None] == scores[:, split].argmax(axis=0)
        boundary = lower + _SPLIT_FRACTION * (upper - lower)
        lows = [low[:, keep], lower, np.where(is_split_axis, boundary, lower)]
        highs = [high[:, keep], np.where(is_split_axis, boundary, upper), upper]
        self._pending.append((np.hstack(lows), np.hstack(highs)))


def _multiply_columns(matrices: Array, columns: Array) -> Array:
    return np.einsum("kij,jk->ik", matrices, columns)


def enclose_tanh(low: Array, high: Array) -> tuple[Array, Array, Array, Array]:
    """Return s, β and δ with tanh(a) in s·a + β ± δ on [low, high], and the maximum of |tanh' - s|."""
    first, last = np.tanh(low), np.tanh(high)
    min_slope = 1 - np.maximum(first**2, last**2)
    max_slope = 1 - np.minimum(np.maximum(first, 0), last) ** 2
    slope = np.minimum(np.maximum((last - first) / (high - low), min_slope), max_slope)
    # tanh(a) - s·a has its extrema at the ends, or at ±a where the slope of tanh is s.
    critical_rate = np.sqrt(1 - slope)
    critical = np.log((1 + critical_rate) / np.sqrt(slope + _TINY))
    peak = critical_rate - slope * critical
    ends = first - slope * low, last - slope * high
    upper = np.maximum(np.maximum(*ends), np.where((low < critical) & (critical < high), peak, -np.inf))
    lower = np.minimum(np.minimum(*ends), np.where((low < -critical) & (-critical < high), -peak, np.inf))
    return slope, (upper + lower) / 2, (upper - lower) / 2, np.maximum(max_slope - slope, slope - min_slope)
