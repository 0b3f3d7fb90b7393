"""The gradient of the loss by BPTT, RTRL or the static method, and its finite-difference check."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.closures import Closure
from ctrnn.core.precision import get_product_precision, use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.status import ConvergenceError
from ctrnn.core.validation import validate_choice
from ctrnn.learning.harness import Verification, verify_gradients
from discrete.derivatives.bptt import backpropagate_tile, build_zero_errors
from discrete.derivatives.losses import Loss, compute_loss_and_cotangent, compute_loss_scale, validate_loss
from discrete.derivatives.rtrl import build_rtrl_tiling, propagate_sensitivities
from discrete.network import Connection, Graph, Network, validate_network
from discrete.network.equation import Activations, Signals, get_outputs
from discrete.network.loops import Kernel
from discrete.simulation.driver import check_finite_simulation
from discrete.simulation.sequences import Rows, Sequences, validate_sequences
from discrete.simulation.tiles import Tile, Tiling, build_tiling

METHODS = ("bptt", "rtrl", "static")


@pytree_dataclass
class Gradient:
    """The result of `gradient`.

    Attributes:
        loss: The value of the loss.
        weights: The gradient with respect to each weight, with the keys and shapes of `net.weights`.
        biases: The gradient with respect to each bias, with the keys and shapes of `net.biases`.
    """

    loss: float
    weights: dict[Connection, np.ndarray]
    biases: dict[str, np.ndarray]


def gradient(
    net: Network, p: Any, targets: Any, *, state: Any = None, method: str = "bptt", loss: Loss | None = None
) -> Gradient:
    """Compute the loss and its gradient with respect to the weights and biases.

    Args:
        net: The network.
        p: The input, as for `simulate`.
        targets: Arrays shaped like the outputs, or a dict by output layer. NaN is excluded from the loss.
        state: The initial delay lines, as for `simulate`. Default: zeros.
        method: "bptt" (default) and "rtrl" give the same total derivative. The first is faster, and the
            memory of the second does not grow with T. "static" treats delayed layer outputs as constants.
        loss: A JAX function `loss(output, target)` of one step, averaged over the steps that have a target.
            Default: the sum of squared errors over steps, outputs and sequences.

    Returns:
        The loss and its gradient.

    Raises:
        ValueError: If an argument is invalid or traced.
        ConvergenceError: If the simulation, the loss or the gradient overflows.
    """
    validate_choice("method", method, METHODS)
    parameters, data = validate_concrete_inputs("gradient", net, p, state)
    rows = data.validate_targets(targets)
    with use_float64():
        value, vector = Objective.from_data(data, rows, loss, method).compute_gradient(parameters)
    if not (np.isfinite(value) and np.isfinite(vector).all()):
        raise diagnose_overflow("the loss or its gradient", parameters, data)
    return Gradient(value, *net.graph.split_parameters(vector))


def verify(
    net: Network, p: Any, targets: Any, *, state: Any = None, loss: Loss | None = None, seed: int = 0
) -> Verification:
    """Check the BPTT and RTRL gradients against finite differences of the loss.

    Args:
        net: The network.
        p: The input, as for `simulate`.
        targets: The targets, as for `gradient`.
        state: The initial delay lines, as for `simulate`. Default: zeros.
        loss: The loss, as for `gradient`.
        seed: The seed of the random test directions. Default 0.

    Returns:
        The result of the check, with `.ok` and the `.errors` of each method.

    Raises:
        ValueError: If an argument is invalid or traced.
        ConvergenceError: If the simulation, the loss or the gradient overflows.
    """
    gradients = {}
    for method in ("bptt", "rtrl"):
        result = gradient(net, p, targets, state=state, method=method, loss=loss)
        gradients[method] = (result.weights, result.biases)
    data = validate_sequences(net.graph, p, state)
    with use_float64():
        objective = Objective.from_data(data, data.validate_targets(targets), loss)

    def compute_loss(entries: Any) -> float:
        with use_float64():
            return objective.compute_loss(net.replace(weights=entries[0], biases=entries[1]).parameters)

    return verify_gradients(compute_loss, (net.weights, net.biases), gradients, seed=seed)


def validate_concrete_inputs(caller: str, net: Any, p: Any, state: Any) -> tuple[np.ndarray, Sequences]:
    """Return the parameter vector and the validated sequences, for a function that cannot be traced."""
    data, parameters = validate_sequences(validate_network(net).graph, p, state), net.parameters
    if is_traced(parameters, data.inputs, data.history):
        raise ValueError(f"{caller} needs concrete arrays; inside jit, vmap or grad, differentiate simulate")
    return parameters, data


def diagnose_overflow(quantity: str, parameters: np.ndarray, data: Sequences) -> ConvergenceError:
    """Return the error for a non-finite `quantity`, or raise the simulation's own if that overflows."""
    check_finite_simulation(parameters, data)
    return ConvergenceError(
        f"{quantity} is not finite, although the simulation is. Strong feedback makes derivatives "
        "explode (see discrete.gradient_flow): reduce its weights, or use shorter sequences."
    )


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss on a dataset as a function of the parameters. Use it inside `use_float64()`."""

    tiling: Tiling
    targets: list[np.ndarray]  # for each tile
    loss: Closure | None
    method: str
    scale: float

    @classmethod
    def from_data(
        cls, data: Sequences, targets: Rows, loss: Loss | None, method: str = "bptt", steps: int | None = None
    ) -> "Objective":
        """Tile the data for `method`. `steps` sets the window length of truncated BPTT."""
        tiling = build_rtrl_tiling(data) if method == "rtrl" else build_tiling(data, steps=steps)
        closure, tile_targets = validate_loss(data.graph, loss), tiling.split_targets(targets)
        return cls(tiling, tile_targets, closure, method, compute_loss_scale(closure, tile_targets))

    def compute_loss(self, parameters: Array) -> float:
        """Return the loss."""
        tiles = zip(self.tiling.simulate_tiles(parameters), self.targets, strict=True)
        values = [
            _compute_tile_loss(self.tiling.graph, tapes, self.loss, targets) for (_, tapes), targets in tiles
        ]
        return self.scale * sum(map(float, values))

    def compute_gradient(self, parameters: Array) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient vector."""
        graph = self.tiling.graph
        total = np.zeros(1 + graph.parameter_count)
        if self.method == "rtrl":
            tiles = propagate_sensitivities(self.tiling, parameters, self.tiling.simulate_tiles(parameters))
            for (_, tapes, rows), targets in zip(tiles, self.targets, strict=True):
                total = _accumulate_rtrl_gradient(graph, tapes, rows, self.loss, targets, total)
        else:
            group = []
            for (tile, tapes), targets in zip(
                self.tiling.simulate_tiles(parameters), self.targets, strict=True
            ):
                group.append((tile, tapes, targets))
                if tile.is_last:
                    total, group = self.backpropagate(parameters, reversed(group), total), []
        total = self.scale * np.asarray(total)
        return float(total[0]), total[1:]

    def backpropagate(
        self, parameters: Array, tiles: Iterable[tuple[Tile, Signals, Array]], total: Array
    ) -> Array:
        """Add the loss and the gradient of consecutive tiles, last first, to `total` = [loss, *gradient]."""
        tiling, static = self.tiling, self.method == "static"
        later_errors = build_zero_errors(tiling.graph, tiling.lanes, static)
        for tile, tapes, targets in tiles:
            arguments = (tiling.graph, parameters, tiling.activations, tapes | tile.inputs)
            total, later_errors = _backpropagation_kernel(
                *arguments,
                self.loss,
                targets,
                later_errors,
                tile.lengths,
                total,
                static=static,
                fused=tiling.is_fused,
            )
        return total


def _accumulate_bptt_gradient(
    graph: Graph,
    parameters: Array,
    activations: Activations,
    tapes: Signals,
    loss: Closure | None,
    targets: Array,
    later_errors: Signals,
    lengths: Array,
    total: Array,
    static: bool,
) -> tuple[Array, Signals]:
    value, cotangent = compute_loss_and_cotangent(loss, get_outputs(graph, tapes), targets)
    tile_gradient, later_errors = backpropagate_tile(
        graph, parameters, activations, tapes, cotangent, later_errors, lengths, static=static
    )
    return total + jnp.append(value, tile_gradient), later_errors


_backpropagation_kernel = Kernel(_accumulate_bptt_gradient, static_argnames=("static",))


@jax.jit
def _compute_tile_loss(graph: Graph, tapes: Signals, loss: Closure | None, targets: Array) -> Array:
    return compute_loss_and_cotangent(loss, get_outputs(graph, tapes), targets)[0]


@jax.jit
def _accumulate_rtrl_gradient(
    graph: Graph, tapes: Signals, rows: Array, loss: Closure | None, targets: Array, total: Array
) -> Array:
    value, cotangent = compute_loss_and_cotangent(loss, get_outputs(graph, tapes), targets)
    tile_gradient = jnp.tensordot(cotangent, rows, 3, precision=get_product_precision())
    return total + jnp.append(value, tile_gradient)[: len(total)]
