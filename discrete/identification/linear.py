"""Linear Box-Jenkins models: the initialisation of every network, and the baseline that it must improve on.

With the poles a_k fixed, a free run is linear in everything else: y = D w + sum_k r_k w / (z - a_k), plus
the modes a_k^t of the initial state. To move the poles, the regression also gets the terms g_k y / (z - a_k);
the zeros of 1 - sum_k g_k / (z - a_k) are the better poles (vector fitting, Gustavsen and Semlyen, 1999:
the Steiglitz-McBride iteration in a basis that stays well conditioned for fast sampling, light damping and
integrators). Every regression is whitened by the disturbance model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from discrete.identification.dataset import Dataset, Fold
from discrete.identification.disturbance import Whitener
from discrete.identification.experiments import Taps

_MAX_RELOCATIONS = 7
_MAX_NEWTON_STEPS = 4
_RELATIVE_TOLERANCE = 2e-3
_INITIAL_RADII = (0.3, 0.95)  # one start for a fast plant and one for a slow plant
_EQUIVALENT_ERROR_RATIO = 1.05  # poles that change the mean squared error by less fit equally well
_DAMPED_RADII = (0.8, 0.95)  # tried in turn for a redundant pole
_TIME_CONSTANTS_IN_RECORD = (2, 1)  # tried in turn as the bound on the slowest mode
_MIN_MSE = 1e-30  # keeps the logarithm of an exact fit finite
_MAX_TESTED_TAPS = 8
_NONLINEARITY_PENALTY = 2.2  # for each added coefficient: the 99.9% point of chi-square over its 24 degrees


class Realization(NamedTuple):
    """[x(t); y(t)] = matrix @ [x(t-1); w(t); 1], with the state and the free run of each span."""

    matrix: np.ndarray
    initial: np.ndarray
    states: list[np.ndarray]
    outputs: list[np.ndarray]


class OutputRecord(NamedTuple):
    """The input taps `w` and one output `y`, with one entry for each span."""

    w: list[np.ndarray]
    y: list[np.ndarray]
    whiteners: list[Whitener]
    at_equilibrium: list[bool]


def build_records(data: Dataset, taps: Taps, fold: Fold = None) -> list[OutputRecord]:
    """Build the record of each output, without the rows that `fold` holds out."""
    w, targets, records = data.get_inputs(taps), data.get_targets(fold), []
    for j in range(data.output_count):
        y = [span[:, j] for span in targets]
        whiteners = [Whitener(data.get_disturbance(j), np.isfinite(span)) for span in y]
        records.append(OutputRecord(w, y, whiteners, data.equilibrium_starts))
    return records


def solve_least_squares(regressors: np.ndarray, target: np.ndarray, ridge: float = 1e-12) -> np.ndarray:
    """Solve the scaled normal equations. `ridge` bounds the coefficients of collinear columns."""
    gram = regressors.T @ regressors
    norms = np.sqrt(np.diag(gram))
    norms = np.maximum(norms, 1e-8 * norms.max(initial=0) + 1e-100)
    gram = gram / np.outer(norms, norms) + ridge * np.eye(len(norms))
    return (np.linalg.solve(gram, (regressors / norms).T @ target).T / norms).T


def _run_recurrence(pole: complex, drive: np.ndarray) -> np.ndarray:
    """Solve x(t) = pole · x(t-1) + drive(t) as a banded system, since scipy.signal is slow to import."""
    band = np.full((2, len(drive)), -pole, order="F")
    return scipy.linalg.get_lapack_funcs("tbtrs", (band, drive))(band, drive, uplo="L", diag="U")[0]


def _filter_modes(poles: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """Filter by 1 / (z - a) for each pole, into (T, order, signals). A complex pair gives two rows."""
    parts, shifted = [], np.vstack([np.zeros_like(signals[:1]), signals[:-1]])
    for pole in poles:
        # The offset keeps a decayed mode out of slow subnormal arithmetic.
        mode = _run_recurrence(pole if pole.imag else pole.real, shifted + 1e-60)
        parts += [mode.real, mode.imag] if pole.imag else [mode]
    return np.stack(parts, axis=1)


def _build_modal_form(poles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Build the real matrix with these poles, and the vector that marks each block's first state."""
    blocks = [[[a.real, -a.imag], [a.imag, a.real]] if a.imag else [[a.real]] for a in poles]
    return scipy.linalg.block_diag(*blocks), np.concatenate([np.eye(len(block))[0] for block in blocks])


class _Regression:
    """The free run of one output as a linear function of all but the poles.

    A span that starts at equilibrium has no free initial state, which would absorb a step in its first rows.
    Its modes start at the steady state of its first input; only an integrator's value remains unknown.
    """

    def __init__(self, poles: np.ndarray, record: OutputRecord) -> None:
        self.poles, self.record = poles, record
        self.matrix, self.block_starts = _build_modal_form(poles)
        integrators = np.repeat(poles == 1, 1 + (poles.imag != 0))
        # Inputs are measured from an equilibrium input, at which no mode is driven and no integrator moves.
        self.origin = record.w[record.at_equilibrium.index(True)][0] if any(record.at_equilibrium) else None
        self.static_gains = ~integrators * np.linalg.solve(
            np.diag(1.0 + integrators) - self.matrix, self.block_starts
        )
        self.forced, self.free, self.whitened, self._projections = [], [], [], []
        order = len(self.block_starts)
        # The ridge keeps a mode that has decayed before the first measurement out of the initial state.
        ridge = 1e-6 * np.eye(order)
        for w, y, whitener, at_equilibrium in zip(*record, strict=True):
            direct = np.hstack([w, np.ones((len(w), 1))])
            drive = direct if self.origin is None else direct - np.append(self.origin, 1)
            start = drive[0] * at_equilibrium
            signals = np.zeros((len(w) + 1, drive.shape[1] + 1))
            signals[0, 0], signals[1:, 1:] = 1, drive - start  # a pulse before the span gives the free modes
            modes = _filter_modes(poles, signals)[1:]
            forced = modes[:, :, 1:] + self.static_gains[:, None] * start
            self.forced.append(np.hstack([forced.reshape(len(w), -1), direct]))
            self.free.append(modes[:, :, 0] * (integrators | (not at_equilibrium)))
            columns = whitener.apply(np.hstack([self.free[-1], self.forced[-1], y[:, None]]))
            free = columns[:, :order]
            self._projections.append((free, np.linalg.solve(free.T @ free + ridge, free.T)))
            self.whitened.append(columns[:, order:])
        self._projected = self._remove_free_response(self.whitened)
        self.coefficients = solve_least_squares(self._projected[:, :-1], self._projected[:, -1])
        errors = self._projected @ np.r_[-self.coefficients, 1]
        self.error = float(errors @ errors) / max(
            sum(whitener.measured.sum() for whitener in record.whiteners), 1
        )

    def _remove_free_response(self, spans: list[np.ndarray]) -> np.ndarray:
        pairs = zip(spans, self._projections, strict=True)
        return np.concatenate([columns - free @ (inverse @ columns) for columns, (free, inverse) in pairs])

    def simulate(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the free part of each span's initial state, and the free runs."""
        weights = np.append(-self.coefficients, 1)
        starts = [
            inverse @ (columns @ weights)
            for columns, (_, inverse) in zip(self.whitened, self._projections, strict=True)
        ]
        parts = zip(self.forced, self.free, starts, strict=True)
        return np.array(starts), [forced @ self.coefficients + free @ start for forced, free, start in parts]

    def build_relocation_system(self, newton: bool) -> np.ndarray:
        """Build the columns [pole terms, other regressors, target]. `newton` filters the run, not y."""
        columns = []
        for y, run, whitener, at_equilibrium in zip(
            self.record.y, self.simulate()[1], self.record.whiteners, self.record.at_equilibrium, strict=True
        ):
            signal, start = run, run[0] * at_equilibrium
            if not newton and len(rows := np.flatnonzero(whitener.measured)):
                # A coloured disturbance persists across a gap, and white noise does not.
                bridge = np.interp(np.arange(len(y)), rows, (y - run)[rows]) * whitener.is_colored
                signal = np.where(whitener.measured, y, run + bridge)
            modes = _filter_modes(self.poles, signal[:, None] - start)[:, :, 0] + start * self.static_gains
            columns.append(whitener.apply(modes))
        return np.c_[self._remove_free_response(columns), self._projected]

    def build_state_space(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the transposed modal form's input matrix, the direct term, and the initial states."""
        coefficients = self.coefficients.reshape(len(self.block_starts) + 1, -1).copy()
        drive, starts = coefficients[:-1], self.simulate()[0]
        if self.origin is not None:
            drive[:, -1] = -drive[:, :-1] @ self.origin
            stable = np.diag(self.matrix) != 1
            resolvent = np.diag(2.0 - stable) - self.matrix.T
            for start, w, at_equilibrium in zip(
                starts, self.record.w, self.record.at_equilibrium, strict=True
            ):
                start += at_equilibrium * stable * np.linalg.solve(resolvent, drive @ np.r_[w[0], 1])
        return drive, coefficients[-1], starts


class _JointRegression:
    """The regressions of one or more outputs that have the same poles."""

    def __init__(self, poles: np.ndarray, records: Sequence[OutputRecord]) -> None:
        self.poles, self.parts = poles, [_Regression(poles, record) for record in records]
        self._errors = np.array([part.error for part in self.parts]) + _MIN_MSE
        self.error = float(np.exp(np.log(self._errors).mean()))

    def relocate_poles(self, *, newton: bool = False) -> np.ndarray:
        """Take a Steiglitz-McBride step, or with `newton` a Gauss-Newton step."""
        matrix, block_starts = self.parts[0].matrix, self.parts[0].block_starts
        systems, order = [part.build_relocation_system(newton) for part in self.parts], len(matrix)
        system = systems[0]
        if len(systems) > 1:  # a triangular factor has the same least-squares solution, in few rows
            factors = [np.linalg.qr(s, "r") / np.sqrt(e) for s, e in zip(systems, self._errors, strict=True)]
            stacked = np.vstack(factors)
            separate = scipy.linalg.block_diag(*(factor[:, order:-1] for factor in factors))
            system = np.c_[stacked[:, :order], separate, stacked[:, -1]]
        gains = solve_least_squares(system[:, :-1], system[:, -1])[:order]
        poles = np.linalg.eigvals(matrix + np.outer(block_starts, gains)).astype(complex)
        poles /= np.maximum(np.abs(poles), 1) ** 2  # mirror the unstable ones
        return poles[poles.imag >= 0]


def _guess_poles(order: int, radius: float) -> np.ndarray:
    angles = (1 - radius) * np.geomspace(1, 3, order // 2 + 1)[: order // 2]
    return np.r_[radius * np.exp(1j * angles), [radius] * (order % 2)]


def find_poles(
    records: Sequence[OutputRecord], order: int, max_radius: float = 1.0
) -> tuple[np.ndarray, float]:
    """Find the common poles of some outputs, within `max_radius`.

    Returns:
        The poles, with one of each complex pair, and the geometric mean of the innovation variances.
    """

    def regress(poles: np.ndarray) -> _JointRegression:
        if max_radius < 1:  # the bounds differ a little, since no two poles may coincide
            ranks = np.argsort(np.argsort(-np.abs(poles)))
            poles = poles / np.maximum(np.abs(poles) / max_radius ** (1 + 0.1 * ranks), 1)
        return _JointRegression(poles, records)

    regressions = []
    for radius in _INITIAL_RADII:
        best = current = regress(_guess_poles(order, radius))
        for _ in range(_MAX_RELOCATIONS - 1):
            previous, current = current, regress(current.relocate_poles())
            best = current if current.error < best.error else best
            if abs(current.error - previous.error) < _RELATIVE_TOLERANCE * current.error:
                break
        regressions.append(best)
    best = min(regressions, key=lambda regression: regression.error)
    # The iteration above stops near the minimum and not on it.
    for _ in range(_MAX_NEWTON_STEPS):
        previous, current = best, regress(best.relocate_poles(newton=True))
        best = current if current.error < best.error else best
        if not best.error < (1 - _RELATIVE_TOLERANCE) * previous.error:
            break
    return best.poles, best.error


def compute_residuals(poles: np.ndarray, record: OutputRecord) -> list[np.ndarray]:
    """Compute each span's free-run residual under the best model with these poles."""
    return [y - run for y, run in zip(record.y, _Regression(poles, record).simulate()[1], strict=True)]


def compute_gains(poles: np.ndarray, record: OutputRecord) -> tuple[np.ndarray, np.ndarray]:
    """Compute each tap's direct term and its static gain, under the best model with these poles."""
    regression = _Regression(poles, record)
    coefficients = regression.coefficients.reshape(len(regression.block_starts) + 1, -1)[:, :-1]
    return coefficients[-1], coefficients[-1] + regression.static_gains @ coefficients[:-1]


def is_nonlinear(poles: np.ndarray, record: OutputRecord) -> bool:
    """Test whether powers of the taps, the free run and its slope help as further inputs (a score test)."""
    runs = _Regression(poles, record).simulate()[1]
    signals = []
    for w, run, y in zip(record.w, runs, record.y, strict=True):
        # The measured slope is there for integrators, whose linear free run may be far off.
        measured_slope = np.nan_to_num(np.r_[0, 0, np.diff(y)[:-1]])[: len(y)]
        signals.append(np.c_[w[:, :_MAX_TESTED_TAPS], run, np.diff(run, prepend=run[0]), measured_slope])
    scale = np.concatenate(signals).std(axis=0) + 1e-12
    # The null model reads the free run too, so that a missing mode is not taken for a nonlinearity.
    null = [np.c_[w, signal[:, -3:]] for w, signal in zip(record.w, signals, strict=True)]
    powers = [np.c_[(signal / scale) ** 2, np.tanh(2 * signal / scale)] for signal in signals]
    full = [np.c_[pair] for pair in zip(null, powers, strict=True)]
    before, after = (_Regression(poles, record._replace(w=w)) for w in (null, full))
    row_count = sum(int(whitener.measured.sum()) for whitener in record.whiteners)
    threshold = (
        _NONLINEARITY_PENALTY
        * (len(after.coefficients) - len(before.coefficients))
        / max(row_count - len(after.coefficients), 1)
    )
    return bool(after.error < np.exp(-threshold) * before.error)


def find_settling_poles(records: Sequence[OutputRecord], order: int) -> np.ndarray:
    """Find poles that settle within the record, unless slower ones fit clearly better.

    The record shows only the initial slope of a slower mode, whose static gain could then be anything.
    """
    poles, error = find_poles(records, order)
    for count in _TIME_CONSTANTS_IN_RECORD:
        max_radius = float(np.exp(-count / max(map(len, records[0].y))))
        if np.abs(poles).max() <= max_radius:
            break
        faster, faster_error = find_poles(records, order, max_radius)
        if faster_error < _EQUIVALENT_ERROR_RATIO * error:
            return faster
    return poles


def damp_redundant_poles(poles: np.ndarray, records: Sequence[OutputRecord]) -> np.ndarray:
    """Reduce the modulus of poles near the unit circle that explain little.

    A linear fit uses redundant poles for spurious resonances, which a network started from it never damps.
    """
    max_error = _EQUIVALENT_ERROR_RATIO * _JointRegression(poles, records).error
    for index in np.argsort(-np.abs(poles)):
        for radius in (radius for radius in _DAMPED_RADII if radius < abs(poles[index])):
            damped = poles.copy()
            damped[index] *= (radius - 0.01 * index) / abs(poles[index])  # no two may coincide
            if _JointRegression(damped, records).error < max_error:
                poles = damped
                break
    return poles


def realize_model(poles: list[np.ndarray], records: list[OutputRecord], integrating: bool) -> Realization:
    """Build the best model with these poles for each output, in whitened states.

    With `integrating`, the first pole's state is not mixed with the others.
    """
    regressions = [_Regression(*pair) for pair in zip(poles, records, strict=True)]
    inputs, direct, initial = zip(
        *(regression.build_state_space() for regression in regressions), strict=True
    )
    # The regression applies the residues after the modes; its transpose applies them before.
    a = scipy.linalg.block_diag(*(regression.matrix.T for regression in regressions))
    b, c = (
        np.vstack(inputs),
        scipy.linalg.block_diag(*(regression.block_starts for regression in regressions)),
    )
    x0 = np.hstack(initial)
    states = [
        _simulate_states(a, np.c_[taps, np.ones(len(taps))] @ b.T, x)
        for taps, x in zip(records[0].w, x0, strict=True)
    ]

    rows = np.concatenate(states)
    mean, scale = rows.mean(axis=0), rows.std(axis=0) + 1e-9
    integrator_count = int(integrating)
    stable_states = ((rows - mean) / scale)[:, integrator_count:]
    variances, axes = np.linalg.eigh(stable_states.T @ stable_states / len(stable_states))
    whiten = (
        scipy.linalg.block_diag(np.eye(integrator_count), (axes / np.sqrt(np.abs(variances) + 1e-8)).T)
        / scale
    )
    matrix = np.block([[a, b], [c, np.array(direct)]])
    n = len(a)
    matrix[:, -1] += matrix[:, :n] @ mean
    matrix[:n, -1] -= mean
    matrix[:, :n] = matrix[:, :n] @ np.linalg.inv(whiten)
    matrix[:n] = whiten @ matrix[:n]
    outputs = [
        np.column_stack(span)
        for span in zip(*(regression.simulate()[1] for regression in regressions), strict=True)
    ]
    return Realization(matrix, (x0 - mean) @ whiten.T, [(x - mean) @ whiten.T for x in states], outputs)


def _simulate_states(a: np.ndarray, drive: np.ndarray, x0: np.ndarray) -> np.ndarray:
    """Solve x(t) = a x(t-1) + drive(t) for a matrix in modal form, whose eigenvectors are orthogonal."""
    poles, vectors = np.linalg.eig(a)
    modal = np.linalg.solve(vectors, np.vstack([x0, drive]).T)
    run = [_run_recurrence(pole, row) for pole, row in zip(poles, modal, strict=True)]
    return (vectors @ np.array(run)).real.T[1:]


def fit_autoregression(
    lags: np.ndarray, exogenous: np.ndarray, target: np.ndarray, ridge: float = 1e-10
) -> np.ndarray:
    """Regress each column of `target` on [lags; exogenous; 1], on the complete rows."""
    regressors = np.c_[lags, exogenous, np.ones(len(lags))]
    complete = np.isfinite(regressors).all(axis=1)
    rows = [complete & np.isfinite(column) for column in target.T]
    return np.array(
        [
            solve_least_squares(regressors[mask], column[mask], ridge)
            for mask, column in zip(rows, target.T, strict=True)
        ]
    )
