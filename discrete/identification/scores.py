"""Evaluation of a fitted model on a record."""

import numpy as np

from ctrnn.core.status import ConvergenceError
from discrete.identification.experiments import split_at_long_gaps
from discrete.identification.fault_codes import keep_fault_codes
from discrete.identification.model import Model

_DEFAULT_WARM_UP_ROWS = 20


def get_warm_up_rows(model: Model, row_count: int, requested: int | None = None) -> int:
    """Return the measured rows that start a free run: by default 20, but at most a fifth of the record."""
    return max(model.lag, min(_DEFAULT_WARM_UP_ROWS, row_count // 5)) if requested is None else requested


@keep_fault_codes()  # the caller has screened the whole record, which is more reliable than its parts
def predict_experiments(
    model: Model, experiments: list[tuple[np.ndarray, np.ndarray]], warm_up_rows: int, horizon: int | None
) -> np.ndarray:
    """Predict the concatenated experiments at `horizon`, or by a free run if it is None.

    Rows that are not predicted are NaN, and a run that overflows is infinite.
    """
    results = [np.full(y.shape, np.nan) for _, y in experiments]
    for (u, y), result in zip(experiments, results, strict=True):
        for rows in (rows for rows in split_at_long_gaps(u) if rows.stop - rows.start > warm_up_rows):
            try:
                run = (
                    model.predict(u[rows], y[rows], horizon)
                    if horizon
                    else model.simulate(u[rows], y[rows][:warm_up_rows])
                )
                result[rows][warm_up_rows:] = run[warm_up_rows:]
            except ConvergenceError:
                result[rows][warm_up_rows:] = np.inf
    return np.concatenate(results)


def compute_rms(errors: np.ndarray) -> np.ndarray:
    """Compute the root mean square of each column, ignoring NaN. A column without values gives NaN."""
    is_known = ~np.isnan(errors)
    with np.errstate(all="ignore"):
        norms = np.hypot.reduce(np.where(is_known, errors, 0), axis=0, initial=0)
        return norms / np.sqrt(is_known.sum(axis=0))
