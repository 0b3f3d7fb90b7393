"""The continuous-time network: its parameters, and its input and output units."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, freeze_array, is_traced
from ctrnn.core.closures import make_picklable
from ctrnn.core.labels import Labels, align_labels, get_names
from ctrnn.core.precision import get_product_precision
from ctrnn.core.validation import (
    validate_array,
    validate_choice,
    validate_count,
    validate_number,
)
from ctrnn.linalg.operators import DenseOperator
from ctrnn.systems.activations import Elementwise, resolve_activation, validate_activation
from ctrnn.systems.equations import Map, VectorField
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import MAX_STATE_SIZE, System, format_type, validate_system

FORMS = ("rate", "activation")
_ARRAYS = ("weights", "bias", "tau", "input_weights", "readout")
_STRUCTURE = ("activation", "form", "inputs", "outputs", "_labels")
_get_arrays, _get_structure = operator.attrgetter(*_ARRAYS), operator.attrgetter(*_STRUCTURE)


class _NetworkLabels(NamedTuple):
    """The labels of the pandas tables that a network was built from."""

    units: Labels = None
    inputs: Labels = None
    outputs: Labels = None


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Network(System[NetworkFlow]):
    """An Almeida network.

    In the rate form tau dx/dt = -x + f(W x + bias + u), and in the activation form
    tau dx/dt = -x + W f(x) + bias + u. If `weights` is a labelled pandas table, labelled arguments are
    matched to its units by name.

    Args:
        weights: W, of shape (N, N). `weights[i, j]` connects unit j to unit i.
        bias: A number or shape (N,). Default 0.
        tau: The positive time constants, a number or shape (N,). Default 1.
        activation: "tanh" (default), "logistic", "relu", "softplus", "linear", or a JAX function of one
            number.
        form: "rate" (default) or "activation".
        inputs: The indices of the units that receive u. Default: all.
        outputs: The indices of the units whose rates are the output. Default: all.
        input_weights: In place of `inputs`, a matrix (N, inputs) that multiplies u.
        readout: In place of `outputs`, a matrix (outputs, N) that multiplies the rates.

    Raises:
        ValueError: If an argument has the wrong shape or is not finite, or N exceeds 32,768.
    """

    weights: Array
    bias: Array
    tau: Array
    input_weights: Array | None
    readout: Array | None
    activation: str | Elementwise
    form: str
    inputs: tuple[int, ...] | None
    outputs: tuple[int, ...] | None
    _labels = _NetworkLabels()

    def __init__(
        self,
        weights: Any,
        *,
        bias: Any = 0.0,
        tau: Any = 1.0,
        activation: str | Elementwise = "tanh",
        form: str = "rate",
        inputs: Sequence[int] | None = None,
        outputs: Sequence[int] | None = None,
        input_weights: Any = None,
        readout: Any = None,
    ) -> None:
        labels = _NetworkLabels(
            get_names(weights) or get_names(weights, 0), get_names(input_weights), get_names(readout, 0)
        )
        bias, tau, input_weights, readout = _align_to_units(
            labels.units, bias=bias, tau=tau, input_weights=input_weights, readout=readout
        ).values()
        weights = _validate_weights(weights)
        size = len(weights)
        if inputs is not None and input_weights is not None:
            raise ValueError("give either inputs or input_weights, not both")
        if outputs is not None and readout is not None:
            raise ValueError("give either outputs or readout, not both")
        vars(self).update(
            weights=freeze_array(weights),
            bias=_validate_unit_vector("bias", bias, size),
            tau=_validate_unit_vector("tau", tau, size),
            input_weights=_validate_projection("input_weights", input_weights, size, unit_axis=0),
            readout=_validate_projection("readout", readout, size, unit_axis=1),
            activation=validate_activation(activation),
            form=validate_choice("form", form, FORMS),
            inputs=_validate_unit_indices("inputs", inputs, size),
            outputs=_validate_unit_indices("outputs", outputs, size),
            _labels=labels,
            _is_validated=True,
        )
        if not is_traced(self.tau) and (self.tau <= 0).any():
            unit = int(np.argmin(self.tau))
            raise ValueError(f"tau must be positive, but unit {unit} has tau = {self.tau[unit]:g}")
        if self.outputs == ():
            raise ValueError("outputs must list at least one unit")

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the arrays and the structure, for JAX."""
        return _get_arrays(self), _get_structure(self)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Return the named arrays and the structure, for JAX."""
        keys = map(jax.tree_util.GetAttrKey, _ARRAYS)
        return list(zip(keys, _get_arrays(self), strict=True)), _get_structure(self)

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], arrays: Any) -> "Network":
        """Rebuild a network without validation: JAX also passes gradients and placeholders as `arrays`."""
        net = object.__new__(cls)
        vars(net).update(zip(_ARRAYS + _STRUCTURE, (*arrays, *structure), strict=True))
        return net

    @classmethod
    def random(cls, n: int, *, gain: float = 0.5, seed: int = 0, **options: Any) -> "Network":
        """Draw a network with independent weights from gain · N(0, 1/n).

        Args:
            n: The number of units.
            gain: Approximately the spectral radius of the weights. Default 0.5.
            seed: The seed of the random generator. Default 0.
            **options: Further keywords of the constructor.

        Returns:
            The network.

        Raises:
            ValueError: If an argument is out of range.
        """
        n = validate_count("n", n, maximum=MAX_STATE_SIZE)
        draws = np.random.default_rng(validate_count("seed", seed, minimum=0)).standard_normal((n, n))
        return cls(validate_number("gain", gain, minimum=0) / n**0.5 * draws, **options)

    def replace(self, **changes: Any) -> "Network":
        """Return a copy with some of the constructor's arguments changed.

        Args:
            **changes: New values, by the names of the constructor's arguments.

        Returns:
            The new network.

        Raises:
            ValueError: If a name is unknown or a value is invalid.
        """
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if unknown := changes.keys() - arguments.keys():
            raise ValueError(f"a Network has no {', '.join(sorted(unknown))}; it has {', '.join(arguments)}")
        units = self._labels.units
        if (weights := changes.get("weights")) is not None:
            changes["weights"] = align_labels("weights", align_labels("weights", weights, units), units, 0)
        net = Network(**(arguments | _align_to_units(units, **changes)))
        vars(net)["_labels"] = _NetworkLabels(
            net._labels.units or (units if net.size == self.size else None),
            net._labels.inputs or (self._labels.inputs if net.input_size == self.input_size else None),
            net._labels.outputs or (self._labels.outputs if net.output_size == self.output_size else None),
        )
        return net

    def discretize(self, dt: float) -> Map:
        """Return the map of explicit Euler steps.

        Args:
            dt: The step size, positive.

        Returns:
            A map with the same inputs and outputs. Its `parameters` are a dict of "weights", "bias",
            "tau" and, where the network has them, "input_weights" and "readout".

        Raises:
            ValueError: If `dt` is not a positive number.
        """
        equation = _NetworkEquation(_get_structure(self))
        return VectorField(
            equation,
            self.size,
            input_size=self.input_size,
            parameters={name: array for name in _ARRAYS if (array := getattr(self, name)) is not None},
            output=equation.compute_output,
        ).discretize(dt)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"activation": make_picklable(self.activation)}

    @property
    def unit_labels(self) -> Labels:
        """The units' labels, if `weights` was a labelled pandas table."""
        return self._labels.units

    @property
    def input_labels(self) -> Labels:
        """The labels of the columns of u, where they are known."""
        return self._select_labels(self.inputs) if self.input_weights is None else self._labels.inputs

    @property
    def output_labels(self) -> Labels:
        """The labels of the columns of the output and of y, where they are known."""
        return self._select_labels(self.outputs) if self.readout is None else self._labels.outputs

    def _select_labels(self, indices: tuple[int, ...] | None) -> Labels:
        units = self._labels.units
        return units if units is None or indices is None else tuple(units[index] for index in indices)

    @property
    def size(self) -> int:
        """N, the number of units."""
        return self.weights.shape[-1]

    @property
    def input_size(self) -> int:
        """The number of columns of u."""
        if self.input_weights is not None:
            return self.input_weights.shape[-1]
        return self.size if self.inputs is None else len(self.inputs)

    @property
    def output_size(self) -> int:
        """The number of columns of the output and of y."""
        if self.readout is not None:
            return self.readout.shape[-2]
        return self.size if self.outputs is None else len(self.outputs)

    def project_input(self, u: Array) -> Array:
        """Return what the input u (..., inputs) adds to each unit's drive."""
        if self.input_weights is not None:
            return _multiply_rows(self.input_weights, u)
        return _scatter_columns(u, self.inputs, self.size)

    def apply_readout_transpose(self, error: Array) -> Array:
        """Convert an error of the outputs (..., outputs) to one of the rates (..., N)."""
        if self.readout is not None:
            return _multiply_rows(self.readout.T, error)
        return _scatter_columns(error, self.outputs, self.size)

    def apply_readout(self, signal: Array) -> Array:
        """Return the output (..., outputs) for the rates `signal` (..., N)."""
        if self.readout is not None:
            return _multiply_rows(self.readout, signal)
        return signal if self.outputs is None else signal[..., np.array(self.outputs)]

    def bind_input(self, u: Array | None = None) -> NetworkFlow:
        """Return the equation under a validated constant input. Call it in the kernel's precision.

        Args:
            u: The result of `validate_input`. Default: no input.

        Returns:
            The `DynamicalSystem` that algorithms take.
        """
        constant = self.bias if u is None else self.bias + self.project_input(u)
        return NetworkFlow(
            DenseOperator(self.weights), constant, self.tau, resolve_activation(self.activation), self.form
        )

    def has_hidden_tracers(self) -> bool:
        """Return whether a user's activation reads values that belong to an enclosing jit, vmap or grad."""
        return callable(self.activation) and is_traced(resolve_activation(self.activation))

    def __repr__(self) -> str:
        activation = getattr(self.activation, "__name__", self.activation)
        return (
            f"Network(units={self.size}, inputs={self.input_size}, outputs={self.output_size}, "
            f"activation={activation!r}, form={self.form!r})"
        )


def validate_network(net: Any) -> Network:
    """Reject anything but a Network, and validate one whose arrays an optimiser has replaced."""
    if not isinstance(net, Network):
        raise ValueError(f"net must be a ctrnn.Network, such as Network(weights); got {format_type(net)}")
    return validate_system(net)


@dataclasses.dataclass(frozen=True)
class _NetworkEquation:
    """A network's equation as the function of a `VectorField` whose parameters are its arrays."""

    structure: tuple[Any, ...]

    def __call__(self, state: Array, u: Array, parameters: dict[str, Array]) -> Array:
        return self._build_network(parameters).bind_input(u).compute_velocity(state)

    def compute_output(self, state: Array, u: Array, parameters: dict[str, Array]) -> Array:
        net = self._build_network(parameters)
        return net.apply_readout(net.bind_input(u).compute_output(state))

    def _build_network(self, parameters: dict[str, Array]) -> Network:
        return Network.tree_unflatten(self.structure, map(parameters.get, _ARRAYS))


def _align_to_units(units: Labels, **arguments: Any) -> dict[str, Any]:
    """Return the constructor's arguments, with each axis of units in the order of the labels."""
    axes = {"bias": 0, "tau": 0, "input_weights": 0, "readout": -1}
    return {
        name: align_labels(name, value, units, axes[name]) if name in axes else value
        for name, value in arguments.items()
    }


def _validate_weights(weights: Any) -> Array:
    if hasattr(weights, "columns") and hasattr(weights, "index"):  # a pandas table
        rows, columns = list(weights.index), list(weights.columns)
        if rows != columns and set(rows) == set(columns):
            raise ValueError(
                "the rows and columns of weights name the units in different orders: pass W[W.index]"
            )
    if hasattr(weights, "toarray"):  # a sparse matrix
        validate_count("the number of units", max(weights.shape), maximum=MAX_STATE_SIZE)
        weights = weights.toarray()
    weights = validate_array("weights", weights)
    if weights.ndim != 2 or weights.shape[0] != weights.shape[1] or weights.size == 0:
        raise ValueError(f"weights must be a square matrix (N, N) with N ≥ 1; got shape {weights.shape}")
    validate_count("the number of units", len(weights), maximum=MAX_STATE_SIZE)
    return weights


def _multiply_rows(matrix: Array, rows: Array) -> Array:
    if isinstance(matrix, np.ndarray) and isinstance(rows, np.ndarray):
        return rows @ matrix.T
    return jnp.matmul(rows, matrix.T, precision=get_product_precision())


def _scatter_columns(rows: Array, units: tuple[int, ...] | None, size: int) -> Array:
    if units is None:
        return rows
    shape, columns = (*rows.shape[:-1], size), np.array(units, dtype=int)
    if not isinstance(rows, np.ndarray):
        return jnp.zeros(shape, rows.dtype).at[..., columns].set(rows)
    scattered = np.zeros(shape)
    scattered[..., columns] = rows
    return scattered


def _validate_unit_vector(name: str, value: Any, size: int) -> Array:
    array = validate_array(name, value)
    if array.shape not in [(), (size,)]:
        raise ValueError(f"{name} must be a number or have shape ({size},); got shape {array.shape}")
    return freeze_array(array * np.ones(size, array.dtype))


def _validate_projection(name: str, value: Any, size: int, unit_axis: int) -> Array | None:
    if value is None:
        return None
    array = validate_array(name, value)
    if array.ndim != 2 or array.shape[unit_axis] != size or array.size == 0:
        expected = f"(outputs, {size})" if unit_axis else f"({size}, inputs)"
        raise ValueError(f"{name} must have shape {expected}; got {array.shape}")
    return freeze_array(array)


def _validate_unit_indices(name: str, value: Any, size: int) -> tuple[int, ...] | None:
    if value is None:
        return None
    units = np.asarray(value)
    if units.ndim != 1 or (units.size and units.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integer unit indices; got {value!r}")
    if (outside := units[(units < 0) | (units >= size)]).size:
        raise ValueError(f"{name} lists unit {outside[0]}, out of range: the units are 0 to {size - 1}")
    distinct, counts = np.unique(units, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"{name} has a repeated index: unit {distinct[counts > 1][0]}")
    return tuple(units.tolist())
