"""Messages on what a record cannot identify, and on what the fit assumed about the experiment."""

import itertools

import numpy as np

from discrete.identification.dataset import Dataset
from discrete.identification.experiments import Names
from discrete.identification.feedback import find_unstable_pole
from discrete.identification.orders import select_order
from discrete.identification.record_analysis import RecordAnalysis

_MAX_SINUSOIDS = 4
_MIN_SINUSOID_POWER = 0.995  # of an input's variance; the remainder may be measurement noise
_MIN_CYCLES = 3  # in a span: with fewer, a step or a ramp looks like a sinusoid too
_PEAK_HALF_WIDTH = 2  # frequency bins of the Hann window's main lobe
_MAX_CORRELATION = 0.999  # between two inputs; above it they are collinear


def list_caveats(analysis: RecordAnalysis, names: Names, order: int) -> list[str]:
    """List the reasons why a model that fits the record may still be wrong on other inputs.

    Args:
        analysis: The linear analysis of the record.
        names: The name of each input.
        order: The model's states for each output.
    """
    data, caveats = analysis.data, []
    channels = sorted({channel for channel, _ in analysis.min_delays})
    for channel in channels:
        # A sinusoid gives two numbers, and a model of this order has 2 * order + 1.
        if 0 < (count := count_sinusoids(data, channel)) <= max(order, 2):
            signal = f"a sum of {count} sinusoids" if count > 1 else "one sinusoid"
            caveats.append(
                f"the input {names[channel]!r} is {signal}, which cannot identify the plant at other "
                "frequencies; add steps or broadband noise"
            )
    u = data.get_input_columns(channels)
    u = (u - u.mean(axis=0)) / (np.sqrt(len(u)) * u.std(axis=0) + 1e-300)
    for (i, first), (j, second) in itertools.combinations(enumerate(channels), 2):
        if abs(u[:, i] @ u[:, j]) > _MAX_CORRELATION:
            caveats.append(
                f"the inputs {names[first]!r} and {names[second]!r} are collinear, which cannot identify "
                "their separate effects; vary one of them alone"
            )
    for channel in analysis.feedback.unexcited:
        caveats.append(
            f"the input {names[channel]!r} follows a PID law with a constant setpoint, which cannot "
            "identify the plant; vary the setpoint, or pass input_delays=0 if there is no controller"
        )
    for channel in analysis.feedback.ambiguous:
        caveats.append(
            f"the record is fitted as a high-pass plant, but a PID controller that sets {names[channel]!r} "
            "from another sensor gives the same record; pass input_delays=0 if there is no controller"
        )
    if pole := find_unstable_pole(data, channels, analysis.feedback):
        caveats.append(
            f"the plant appears unstable without its controller (a pole of modulus {pole:.4g}), so a free "
            "run cannot identify it; fit the closed loop from the setpoint to the output"
        )
    elif analysis.has_few_steps and _has_unsettled_mode(analysis):
        caveats.append(
            "the step response does not settle within the record, which cannot identify the static gain; "
            "unless the plant integrates, record for longer"
        )
    return caveats


def _has_unsettled_mode(analysis: RecordAnalysis) -> bool:
    """Whether the best linear model has a time constant longer than any span."""
    poles = np.concatenate(select_order(analysis.summaries, analysis.data.row_count).poles)
    return bool(np.abs(poles).max() > np.exp(-1 / analysis.data.max_span_length))


def list_assumptions(analysis: RecordAnalysis, names: Names) -> list[str]:
    """List what the fit concluded about the experiment."""
    notes = [
        f"the input {names[channel]!r} reacts to the output, so the record is treated as a closed loop"
        for channel in analysis.feedback.channels
    ]
    if step_test := analysis.step_test:
        start = "starts at equilibrium" if analysis.data.at_equilibrium else "does not start at equilibrium"
        untested = "; the validation cannot test other levels" * (step_test.level_count < 3)
        notes.append(
            f"the record is a step test with {step_test.level_count} input levels, and {start}{untested}"
        )
    return notes


def count_sinusoids(data: Dataset, channel: int) -> int:
    """Count the sinusoids that make up an input, or return 0 if it has more than a few or is not periodic."""
    signals = [u[:, 0] for u in data.get_inputs(((channel, 0),))]
    length = max(map(len, signals))
    signals = [signal for signal in signals if 2 * len(signal) >= length]
    power = np.zeros(length // 2 + 1)
    for signal in signals:
        window = np.hanning(len(signal))
        power += np.abs(np.fft.rfft(window * (signal - window @ signal / (window.sum() or 1)), length)) ** 2
    total, half_width = power.sum(), _PEAK_HALF_WIDTH * length // min(map(len, signals))
    for count in range(1, _MAX_SINUSOIDS + 1):
        if (peak := int(power.argmax())) < _MIN_CYCLES or not power[peak]:
            break
        power[max(peak - half_width, 0) : peak + half_width + 1] = 0
        if power.sum() < (1 - _MIN_SINUSOID_POWER) * total:
            return count
    return 0
