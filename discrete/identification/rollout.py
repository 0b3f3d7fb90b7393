"""The runtime's equations over whole records, in standardised units and with one result for each member.

Long loops are compiled, and run in chunks of a fixed length so that all records share one kernel.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import pad_rows
from ctrnn.core.precision import use_float64
from discrete.identification.experiments import gather_taps
from discrete.identification.runtime import (
    FilterState,
    ModelArrays,
    Run,
    add_season,
    advance_state,
    compute_jacobian,
    filter_row,
    prune_hypotheses,
)

_CHUNK_ROWS = 256
_ORIGINS_PER_BATCH = 2048  # bounds the memory of multistep predictions
WEIGHT_KEYS = ("from_state", "from_input", "from_hidden", "bias")
_MEMBER_KEYS = (*WEIGHT_KEYS, "noise")
FILTER_KEYS = (*_MEMBER_KEYS, "season_gain", "smoothing_scale")


class Estimates(NamedTuple):
    """The filter's estimates after each row.

    Attributes:
        states: Shape (T, members, states).
        baselines: The seasonal profile's value for each row, which is known one period earlier. Its shape is
            (T + period, outputs), or (0, outputs) without a season.
    """

    states: np.ndarray
    baselines: np.ndarray


def select_members(arrays: ModelArrays, members: slice) -> ModelArrays:
    """Return the arrays that a free run of some members needs."""
    return arrays | {name: arrays[name][members] for name in _MEMBER_KEYS}


@functools.partial(jax.jit, static_argnames="step")
def _scan_chunk(step: Callable[..., Any], weights: ModelArrays, carry: Any, rows: Any) -> Any:
    return jax.lax.scan(functools.partial(step, weights), carry, rows)


def _step_filter(weights: ModelArrays, state: FilterState, row: Any) -> Any:
    taps, y = row
    # One hypothesis is left, so the compiler may drop the likelihood.
    state = filter_row(weights, state, taps, y, xp=jnp)[0]._replace(cost=state.cost)
    return state, (state.x[:, 0], state.profile[-1] if len(state.profile) else y[:0])


def _step_free_run(weights: ModelArrays, x: Any, row: Any) -> Any:
    result, _ = advance_state(weights, x, row[0][None], jnp)
    return result[..., : x.shape[-1]], (result[:, 0],)


def _scan_rows(
    step: Callable[..., Any], arrays: ModelArrays, carry: Any, *rows: np.ndarray
) -> list[list[Any]]:
    """Return the outputs of `step`, as one list of arrays for each chunk."""
    chunks = []
    with use_float64():
        weights = {name: jnp.asarray(arrays[name], np.float64) for name in FILTER_KEYS}
        for start in range(0, len(rows[0]), _CHUNK_ROWS):
            padded = [pad_rows(array[start : start + _CHUNK_ROWS], _CHUNK_ROWS) for array in rows]
            carry, results = _scan_chunk(step, weights, carry, padded)
            chunks.append([np.asarray(result)[: len(rows[0]) - start] for result in results])
    return chunks


def filter_record(arrays: ModelArrays, u: np.ndarray, y: np.ndarray) -> Estimates:
    """Estimate the state in each row from the measurements up to that row."""
    run = Run(arrays)
    state = run.filter_state
    chunks = [[np.empty((0, *state.x.shape[::2])), state.profile]]
    # A remainder of less than one chunk does not justify a compilation.
    eager_rows = len(y) if len(y) <= arrays["settling"] + _CHUNK_ROWS else int(arrays["settling"])
    for row in range(eager_rows):
        run.process_row(u[row], y[row])
        state = prune_hypotheses(run.filter_state)
        chunks.append([state.x.swapaxes(0, 1), state.profile[-1:]])
    taps = gather_taps(u, arrays["taps"], np.arange(eager_rows, len(y)))
    chunks += _scan_rows(_step_filter, arrays, prune_hypotheses(state), taps, y[eager_rows:])
    states, baselines = zip(*chunks, strict=True)
    return Estimates(np.concatenate(states), np.concatenate(baselines) if arrays["period"] else state.profile)


def simulate_members(arrays: ModelArrays, x: np.ndarray, u: np.ndarray, start: int) -> np.ndarray:
    """Simulate the networks' outputs (members, T - start, outputs), given the states x before row `start`."""
    taps = gather_taps(u, arrays["taps"], np.arange(start, len(u)))
    chunks = [chunk[0] for chunk in _scan_rows(_step_free_run, arrays, x[:, None], taps)]
    results = np.concatenate([np.empty((0, len(x), arrays["from_hidden"].shape[-1])), *chunks])
    return results[..., x.shape[-1] :].swapaxes(0, 1)


def continue_record(arrays: ModelArrays, u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Simulate the rows of u after the end of y, including the season: (members, rows, outputs)."""
    estimates, period = filter_record(arrays, u, y), int(arrays["period"])
    outputs = simulate_members(arrays, estimates.states[-1], u, len(y))
    profile = estimates.baselines[len(y) :]
    for start in range(0, outputs.shape[1], period) if period else ():
        block = outputs[:, start : start + period]
        block[:], profile = add_season(arrays, block, profile[: block.shape[1]])
    return outputs


def predict_ahead(
    arrays: ModelArrays, estimates: Estimates, u: np.ndarray, origins: np.ndarray, steps: int
) -> Iterator[np.ndarray]:
    """Yield the outputs (members, origins, outputs) 1, 2, ... rows after each origin, holding the last u."""
    x, state_count = estimates.states[origins].swapaxes(0, 1), estimates.states.shape[-1]
    profile = [estimates.baselines[origins + 1 + phase] for phase in range(min(arrays["period"], steps))]
    for step in range(steps):
        taps = gather_taps(u, arrays["taps"], np.minimum(origins + step + 1, len(u) - 1))
        with np.errstate(all="ignore"):
            result, _ = advance_state(arrays, x, taps)
        x, outputs = result[..., :state_count], result[..., state_count:]
        if profile:
            phase = step % len(profile)
            outputs, profile[phase] = add_season(arrays, outputs, profile[phase])
        yield outputs


def predict_rows(arrays: ModelArrays, u: np.ndarray, y: np.ndarray, horizon: int, lag: int) -> np.ndarray:
    """Predict row t from y up to t - horizon: (members, T, outputs), NaN with fewer than `lag` such rows."""
    result = np.full((len(arrays["bias"]), *y.shape), np.nan)
    if len(y) - horizon < lag:
        return result
    estimates = filter_record(arrays, u, y[:-horizon])
    for start in range(lag - 1, len(y) - horizon, _ORIGINS_PER_BATCH):
        origins = np.arange(start, min(start + _ORIGINS_PER_BATCH, len(y) - horizon))
        for outputs in predict_ahead(arrays, estimates, u, origins, horizon):
            last_outputs = outputs
        result[:, origins + horizon] = last_outputs
    return result


def linearize_step(
    arrays: ModelArrays, states: np.ndarray, u: np.ndarray, rows: np.ndarray, member: int = 0
) -> tuple[np.ndarray, ...]:
    """Return one member's matrices A, B and C for the steps from `states` (rows, states) into `rows`."""
    weights, state_count = select_members(arrays, slice(member, member + 1)), int(arrays["states"][member])
    _, hidden = advance_state(weights, states[None], gather_taps(u, arrays["taps"], rows))
    by_state, by_tap = (
        np.nan_to_num(compute_jacobian(weights, source, hidden)[0].mT)
        for source in ("from_state", "from_input")
    )
    by_state = by_state[..., :state_count]
    return by_state[:, :state_count], by_tap[:, :state_count], by_state[:, states.shape[-1] :]
