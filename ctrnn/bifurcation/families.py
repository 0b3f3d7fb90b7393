"""`vary`: one-parameter families of systems, by the name of the parameter."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ctrnn.analysis.state_space import TransformedFunction
from ctrnn.core.arrays import Array
from ctrnn.systems.equations import EquationSystem
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, bind_concrete_input

_MAX_LISTED_NAMES = 12


@dataclasses.dataclass(frozen=True)
class InputFamily:
    """The family of a vector field or a map whose input varies.

    Building a member traces its function, so `continuation` binds `build_input(p)` to `system` instead.
    """

    system: System
    build_input: Callable[[float], Array]
    build_member: Callable[[float], System]

    def __call__(self, p: float) -> System:
        """Return the system with the input at p built in."""
        return self.build_member(p)


def vary(net: System, name: str, *, u: Any = None) -> tuple[Callable[[float], Any], float | None]:
    """Build the family in which one named parameter changes, for `continuation`.

    Args:
        net: A `Network`, `VectorField` or `Map`.
        name: An array, all of whose entries change together, or one entry, as in "u[0]" or "weights[0,1]".
            A network has "gain" (a factor on all weights), "bias", "tau", "weights" and "u". Another system
            has "u" and the leaves of its `parameters`: "rate" or "layer.rate" in a dict, "parameters[1]" in
            a tuple, and "parameters" for a single array.
        u: The constant input, of shape (inputs,), which is built into every member. Default: zero.

    Returns:
        The function from p to a system, and the current value of p, which is None if the entries differ.

    Raises:
        ValueError: If `name` is unknown or its index is out of range.
    """
    bind_concrete_input(net, u, allow_batch=False)
    arrays, build_member = (
        _list_network_arrays(net) if isinstance(net, Network) else _list_equation_arrays(net)
    )
    arrays["u"] = net.validate_input(u)
    key, index = _parse_name(str(name).replace(" ", ""), arrays)
    shape = np.shape(arrays[key])
    needs_index = index or (key == "weights" and isinstance(net, Network))
    if needs_index and (len(index) != len(shape) or (np.array(index) >= shape).any()):
        raise ValueError(f"parameter {name!r} is not an entry of {key}, whose shape is {shape}")
    if not np.size(arrays[key]):
        raise ValueError(f"parameter {key!r} has no entries in this system")

    def build_array(p: float) -> Array:
        changed = np.array(arrays[key])
        changed[index] = p
        return changed

    def build_family_member(p: float) -> System:
        return build_member(arrays | {key: build_array(p)})

    values = np.unique(np.asarray(arrays[key])[index])
    value = float(values[0]) if len(values) == 1 else None
    if key == "u" and not isinstance(net, Network):
        return InputFamily(net, build_array, build_family_member), value
    return build_family_member, value


def _parse_name(name: str, arrays: dict[str, Array]) -> tuple[str, tuple[int, ...]]:
    """Split a name into a key of `arrays` and an index."""
    match = re.fullmatch(r"(.+)\[(\d{1,9}(?:,\d{1,9})*)\]", name)
    if name in arrays:
        return name, ()
    if match and match[1] in arrays:
        return match[1], tuple(map(int, match[2].split(",")))
    names = ", ".join([*arrays][:_MAX_LISTED_NAMES] + ["..."] * (len(arrays) > _MAX_LISTED_NAMES))
    raise ValueError(f"parameter must be one of {names}, or an entry such as u[0]; got {name!r}")


def _list_network_arrays(net: Network) -> tuple[dict[str, Array], Callable[[dict[str, Array]], System]]:
    """Return the arrays that can vary, and the function that builds a member from them."""

    def build_member(arrays: dict[str, Array]) -> System:
        bias = arrays["bias"] + net.project_input(arrays["u"])
        return net.replace(weights=arrays["gain"] * arrays["weights"], bias=bias, tau=arrays["tau"])

    return {"gain": np.ones(1), "bias": net.bias, "tau": net.tau, "weights": net.weights}, build_member


def _list_equation_arrays(net: System) -> tuple[dict[str, Array], Callable[[dict[str, Array]], System]]:
    """Return the leaves of `parameters` by name, and the function that builds a member from them."""
    assert isinstance(net, EquationSystem)
    leaves, structure = jax.tree.flatten_with_path(net.parameters)
    names = [_format_path(path) for path, _ in leaves]

    def build_member(arrays: dict[str, Array]) -> System:
        changes = {"parameters": jax.tree.unflatten(structure, [arrays[name] for name in names])}
        if net.input_size:
            changes["function"] = TransformedFunction(net.function, arrays["u"])
            changes["output"] = net.output and TransformedFunction(net.output, arrays["u"])
        return net.replace(**changes)

    return {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}, build_member


def _format_path(path: tuple[Any, ...]) -> str:
    name = "parameters"
    for entry in path:
        is_index = isinstance(entry, jax.tree_util.SequenceKey)
        name += str(entry) if is_index else "." + jax.tree_util.keystr((entry,), simple=True)
    name = name.replace(" ", "")
    return name if name == "parameters.u" else name.removeprefix("parameters.")  # "u" is the input
