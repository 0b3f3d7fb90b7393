"""The parameters of a system that training changes, and the constraints on them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.labels import align_labels
from ctrnn.core.validation import validate_array, validate_choice
from ctrnn.learning.keywords import reject_keywords
from ctrnn.systems.equations import EquationSystem
from ctrnn.systems.network import Network
from ctrnn.systems.system import System

NETWORK_PARAMETERS = ("weights", "bias", "input_weights", "readout")


def get_parameters(net: System) -> Any:
    """Return the pytree that a gradient refers to: `parameters`, or a dict of a Network's arrays."""
    if isinstance(net, EquationSystem):
        return net.parameters
    return {name: array for name in NETWORK_PARAMETERS if (array := getattr(net, name)) is not None}


def replace_parameters(net: System, parameters: Any) -> System:
    """Return the system with `parameters` in place of the result of `get_parameters`."""
    return net.replace(**parameters) if isinstance(net, Network) else net.replace(parameters=parameters)


def merge_parameters(parameters: Any, selected: Any) -> Any:
    """Return `parameters` with new values of the part that `ParameterSelection.select` returned."""
    if isinstance(parameters, dict):
        return parameters | selected
    return parameters if isinstance(selected, dict) else selected


def require_parameters(net: System) -> None:
    """Raise ValueError if the system has no parameter to differentiate by."""
    if not any(leaf.size for leaf in jax.tree.leaves(get_parameters(net))):
        raise ValueError(f"net has no parameters: pass them as {type(net).__name__}(..., parameters=...)")


@dataclasses.dataclass(frozen=True)
class ParameterSelection:
    """Which parameters are learned, and how a network's weights may change."""

    names: tuple[str, ...] | None  # None selects the whole pytree
    weight_mask: Array | None
    is_symmetric: bool
    signs: Array | None = None  # of each column of the weights
    extra_names: tuple[str, ...] = ()  # what is learned besides the parameters: "tau" or "x0"

    def select(self, parameters: Any) -> Any:
        """Return the learned part of the parameters, or of their gradient."""
        return parameters if self.names is None else {name: parameters[name] for name in self.names}

    def update_system(self, net: System, learned: Any) -> System:
        """Return the system with new values of the learned part."""
        return replace_parameters(net, merge_parameters(get_parameters(net), learned))

    def project(self, change: Any) -> Any:
        """Return the nearest change of the learned part that keeps the constraints."""
        if self.weight_mask is None or "weights" not in change:
            return change
        weights = (change["weights"] + change["weights"].T) / 2 if self.is_symmetric else change["weights"]
        return change | {"weights": jnp.where(self.weight_mask, weights, 0)}

    def project_gradient(self, gradient: Any, learned: Any) -> Any:
        """Like `project`, and zero for each weight that its sign holds at zero."""
        if self.signs is not None and "weights" in gradient:
            is_blocked = (learned["weights"] == 0) & (self.signs * gradient["weights"] > 0)
            gradient = gradient | {"weights": jnp.where(is_blocked, 0, gradient["weights"])}
        return self.project(gradient)

    def clip_to_signs(self, learned: Any) -> Any:
        """Return the learned part with zero in place of each weight of the wrong sign."""
        if self.signs is None or "weights" not in learned:
            return learned
        return learned | {"weights": jnp.where(self.signs * learned["weights"] < 0, 0, learned["weights"])}


def validate_selection(
    net: System, learn: Any, mask: Any, symmetric: bool, signs: Any = None, extra_names: tuple[str, ...] = ()
) -> tuple[System, ParameterSelection]:
    """Validate the keywords of `train`. Return the system to start from, and the selection.

    `extra_names` are the variables besides the parameters that `learn` may name.
    """
    names, extra_names = (
        (None, ()) if learn is None else _validate_names(learn, get_parameters(net), extra_names)
    )
    if not extra_names:
        require_parameters(net)
    if not isinstance(net, Network):
        if mask is not None or symmetric or signs is not None:
            raise ValueError(
                f"signs, mask and symmetric constrain the weights of a Network; got a {type(net).__name__}, "
                "whose function must impose its own constraints"
            )
        return net, ParameterSelection(names, None, False, None, extra_names)
    mask = _validate_mask(mask, net)
    if signs is not None:
        reject_keywords("signs", symmetric=symmetric)
        signs = _validate_signs(signs, net, mask & (names is None or "weights" in names))
        net = net.replace(weights=signs * abs(net.weights))
    if symmetric:
        net, mask = net.replace(weights=_symmetrize_weights(net.weights, mask)), mask & mask.T
    return net, ParameterSelection(names, mask, symmetric, signs, extra_names)


def _validate_names(
    learn: Any, parameters: Any, extra_names: tuple[str, ...]
) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
    """Return the names of the learned parameters, or None for all, and those of the other variables."""
    names = list(learn) if np.iterable(learn) and not isinstance(learn, str) else [learn]
    if not names:
        raise ValueError("learn must name at least one array")
    keys = list(parameters) if isinstance(parameters, dict) else []
    extra_names = tuple(name for name in extra_names if name not in keys)  # a parameter takes precedence
    selects_all = any(name is ... for name in names)
    names = [name for name in names if name is not ...]
    if not isinstance(parameters, dict) and any(name not in extra_names for name in names):
        raise ValueError(
            f"learn names keys of parameters, which must be a dict; got {type(parameters).__name__}"
        )
    names = [validate_choice("each name in learn", name, [*keys, *extra_names]) for name in names]
    selected = None if selects_all else tuple(name for name in names if name in keys)
    return selected, tuple(name for name in extra_names if name in names)


def _validate_signs(signs: Any, net: Network, is_learned: Array) -> Array:
    signs = validate_array("signs", align_labels("signs", signs, net.unit_labels))
    if signs.shape != (net.size,):
        raise ValueError(f"signs must have shape ({net.size},), one for each unit; got shape {signs.shape}")
    if (indices := np.flatnonzero(abs(signs) != 1)).size:
        raise ValueError(f"signs must hold only +1 and -1, but signs[{indices[0]}] is {signs[indices[0]]:g}")
    if (conflicts := ~is_learned & (signs * net.weights < 0)).any():
        row, column = np.argwhere(conflicts)[0]
        raise ValueError(
            f"signs[{column}] is {signs[column]:+g}, but mask or learn fixes weights[{row}, {column}] at "
            f"{net.weights[row, column]:g}"
        )
    return signs


def _validate_mask(mask: Any, net: Network) -> Array:
    shape = net.weights.shape
    mask = align_labels("mask", align_labels("mask", mask, net.unit_labels), net.unit_labels, 0)
    mask = np.ones(shape, bool) if mask is None else validate_array("mask", mask)
    if mask.shape != shape:
        raise ValueError(f"mask must be {shape}, like the weights; got {mask.shape}")
    if (invalid_values := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(f"mask must hold only 0 (keep) and 1 (learn); got {invalid_values[0]:g}")
    return mask.astype(bool)


def _symmetrize_weights(weights: Array, mask: Array) -> Array:
    if (conflicts := ~mask & ~mask.T & (weights != weights.T)).any():
        row, column = np.argwhere(conflicts)[0]
        raise ValueError(
            f"symmetric=True, but mask fixes weights[{row}, {column}] and weights[{column}, {row}] at "
            "different values"
        )
    return np.where(mask, np.where(mask.T, (weights + weights.T) / 2, weights.T), weights)
