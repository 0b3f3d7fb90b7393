"""The multistart Newton search for equilibria, which proves nothing about completeness."""

import numpy as np

from ctrnn.analysis.batches import group_points, solve_regularized
from ctrnn.analysis.root_problems import RootProblem
from ctrnn.analysis.state_space import is_bounded
from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra

MERGE_TOLERANCE = 1e-7  # rounding splits a double root by about sqrt(eps)
_MAX_ROOT_COUNT = 20_000
_MIN_REGULAR_EIGENVALUE = 1e-6  # the width of the band in which stability counts as marginal
_MAX_STALLED_ROUNDS = 2
_ROUND_COST = 1e7  # the call overhead of a round, which exceeds the arithmetic of a small system
_MIN_STARTS, _MAX_STARTS = 256, 16_384  # for each round, if the budget allows
_STEPS_PER_START = 100  # sizes a round so that the budget covers several


def compute_index_signs(problem: RootProblem, roots: Array) -> Array:
    """Return the sign of det L at each root, or 0 where L is singular to working precision."""
    signs = []
    for block in problem.split_batch(len(roots)):
        matrices = problem.build_matrix(roots[block])
        sign = guard_linear_algebra(np.linalg.slogdet)(matrices)[0]
        matrices[sign == 0] = np.eye(problem.size)
        # Inverse iteration, because a long feedforward chain has a tiny singular value at a regular root.
        probe = solve_regularized(matrices, np.random.default_rng(0).standard_normal((problem.size, 1)))
        probe /= abs(probe).max(axis=1, keepdims=True)
        growth = abs(solve_regularized(matrices, probe)).max(axis=(1, 2))
        signs.append(np.where(growth * _MIN_REGULAR_EIGENVALUE < 1, sign, 0))
    return np.concatenate(signs).astype(int)


class MultistartSearch:
    """The distinct `roots` that are known, with the `signs` of det L."""

    def __init__(self, problem: RootProblem, seed: int) -> None:
        self.problem, self._rng = problem, np.random.default_rng(seed)
        self.roots, self.signs = np.zeros((0, problem.size)), np.zeros(0, int)
        self._operation_count = 0.0

    def add_starts(self, starts: Array) -> int:
        """Run Newton's method from `starts`, and pass its roots to `add_roots`."""
        roots, step_count = self.problem.find_roots(starts)
        self._operation_count += step_count * self.problem.step_cost
        return self.add_roots(roots)

    def add_roots(self, roots: Array) -> int:
        """Store the new roots. Return how many of them are regular and in the search region."""
        known_count, roots = len(self.roots), np.concatenate([self.roots, roots])
        representatives = group_points(roots, MERGE_TOLERANCE, self.problem.scale)[0]
        new_roots = roots[representatives[representatives >= known_count]]
        signs = compute_index_signs(self.problem, new_roots)
        self.roots, self.signs = np.concatenate([self.roots, new_roots]), np.concatenate([self.signs, signs])
        return int(np.count_nonzero(signs[self.problem.is_in_search_region(new_roots)]))

    def run_rounds(self, max_operations: float) -> None:
        """Draw random starts until no new root appears and the index sum is right, or the budget ends."""
        stalled_rounds, limit = 0, self._operation_count + max_operations
        has_known_index_sum = is_bounded(self.problem.flow)
        max_starts = min(int(max_operations / (_STEPS_PER_START * self.problem.step_cost)), _MAX_STARTS)
        while self._operation_count < limit and len(self.roots) < _MAX_ROOT_COUNT:
            start_count = min(max(_MIN_STARTS, 4 * int(np.count_nonzero(self.signs))), max_starts)
            self._operation_count += _ROUND_COST
            with np.errstate(all="ignore"):
                new_count = self.add_starts(self._draw_starts(max(start_count // 4, 1)))
            stalled_rounds = 0 if new_count else stalled_rounds + 1
            is_root_missing = has_known_index_sum and self.signs.all() and self.signs.sum() != 1
            if stalled_rounds >= _MAX_STALLED_ROUNDS and not is_root_missing:
                return

    def _draw_starts(self, count: int) -> Array:
        """Return `count` starts from each of several distributions."""
        starts, rows = self.problem.draw_starts(self._rng, count), np.arange(count)[:, None]
        relaxed = self.problem.take_euler_steps(np.where(rows % 2, starts[0], starts[1]))
        if len(roots := self.roots[self.problem.is_in_search_region(self.roots)]):
            # Saddles lie between attractors, and an odd function mirrors each root.
            first, second = roots[self._rng.integers(0, len(roots), (2, count))]
            fractions = self._rng.choice([0.5, 0.5, 0.3, -0.5], (count, 1))
            starts.append(np.where(rows % 4, first + fractions * (second - first), -first))
        return np.concatenate([relaxed, *starts])
