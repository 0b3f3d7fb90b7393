"""A user's Optax optimizer, as the trainers of both packages run it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure, call_compiled, trace_closure


class Optimizer:
    """An optimizer that is validated against a pytree of parameters. Use it under `use_float64()`.

    Attributes:
        initial_state: The optimizer's initial state.
        uses_line_search: Whether it evaluates the loss in a line search, and therefore needs the data.
    """

    def __init__(self, optimizer: Any, parameters: Any) -> None:
        import optax  # slow to import, and only training needs it

        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(
                f"optimizer must be an Optax optimizer, such as optax.adam(0.01); got {optimizer!r}"
            )
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optimizer.gradient_transformation()
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._traced: dict[Any, Closure] = {}
        self.initial_state = call_compiled(
            trace_closure("optimizer", optimizer.init, parameters, differentiable=False), parameters
        )
        if isinstance(self.initial_state, optax.LookaheadState):
            raise ValueError("optax.lookahead keeps two sets of parameters: pass the optimizer inside it")
        self.uses_line_search = False

        def record_line_search(_: Any) -> Array:
            self.uses_line_search = True
            return jnp.zeros(())

        def run_trial_update(state: Any, parameters: Any) -> Any:
            return self.update(parameters, state, parameters, jnp.zeros(()), record_line_search)

        trace_closure("optimizer", run_trial_update, self.initial_state, parameters, differentiable=False)

    def update(
        self, gradient: Any, state: Any, parameters: Any, loss: Array, compute_loss: Callable[..., Array]
    ) -> Any:
        """Return the change of the parameters, and the next state."""
        return self._optimizer.update(
            gradient, state, parameters, value=loss, grad=gradient, value_fn=compute_loss
        )

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Trace `step`, which calls `update`, once for each set of shapes, and run it compiled."""
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(arguments))
        if shapes not in self._traced:
            self._traced[shapes] = trace_closure("optimizer", step, *arguments, differentiable=False)
        return call_compiled(self._traced[shapes], *arguments)
