"""The objective of training on equilibria."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, convert_to_numpy
from ctrnn.core.status import ConvergenceError, Status, require_stable
from ctrnn.equilibrium.eager import EagerRelaxation
from ctrnn.equilibrium.relaxation import build_relaxation, relax, relax_batch
from ctrnn.equilibrium.settings import RelaxationSettings
from ctrnn.learning.gradients import GradientMethod, compute_gradient, validate_examples
from ctrnn.learning.losses import compute_losses, differentiate_losses
from ctrnn.learning.parameters import ParameterSelection
from ctrnn.learning.trainer import Evaluation, Learned
from ctrnn.spectrum.certificates import find_contraction_certificate
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, bind_concrete_input

_DEFAULT_MIN_DECAY_RATE = 0.01  # in units of 1 / time scale: relaxation stays far inside its time limit


def validate_patterns(net: System, u: Any, y: Any, x0: Any, source: str = "") -> tuple[Array, ...]:
    """Return u, y and x0 with one row for each pattern. `source` prefixes error messages."""
    try:
        *arrays, count = validate_examples(net, u, y, x0)
    except ValueError as error:
        raise ValueError(f"{source}{error}") from None
    return tuple(np.broadcast_to(array, (count or 1, array.shape[-1])) for array in arrays)


@dataclasses.dataclass
class EquilibriumObjective:
    """The loss at the equilibria, among the systems on which every pattern is stable with a margin."""

    net: System
    x0: Array
    examples: tuple[Array, ...]  # u, y and x0
    selection: ParameterSelection
    settings: RelaxationSettings
    method: GradientMethod
    min_margin: float | None
    throw: bool
    _min_decay_rates: Array = None
    _equilibria: Array = None
    _may_contract: bool = True

    def evaluate_start(self, learned: Learned) -> Evaluation:
        """Evaluate the patterns, and unless `throw` is set, exclude those that are not STABLE."""
        return self._evaluate_new_examples(self._build_net(learned), throw=self.throw)

    def _evaluate_new_examples(self, net: System, *, throw: bool) -> Evaluation:
        u, _, x0 = self.examples
        relaxation = relax_batch(net, u, x0, len(u), self.settings)
        is_stable = relaxation.result.status == Status.STABLE
        if throw or not is_stable.any():
            advice = "Training must start from a system on which the patterns reach stable equilibria."
            require_stable(relaxation.result.status, advice)
        if not is_stable.all():
            self.examples = tuple(array[is_stable] for array in self.examples)
            relaxation = self._relax_stably(net, self.examples[0], self.examples[2])
        # A pattern that starts below the required margin must keep the margin that it has.
        required = self._compute_min_decay_rate(relaxation)
        evaluation = self._differentiate(net, relaxation, self.examples)
        self._min_decay_rates = np.minimum(relaxation.compute_margins(required), required)
        self._equilibria = relaxation.result.state
        return evaluation

    def evaluate_batch(self, learned: Learned, batch: tuple[Array, ...]) -> Evaluation:
        """Evaluate a minibatch from its own starts."""
        net = self._build_net(learned)
        return self._differentiate(net, self._relax_stably(net, batch[0], batch[2]), batch)

    def evaluate_epoch(self, learned: Learned) -> Evaluation:
        """Evaluate every pattern, and require its margin."""
        net, (u, _, x0) = self._build_net(learned), self.examples
        relaxation = self._relax_stably(net, u, self._equilibria if self._allows_warm_start(net) else x0)
        if not (relaxation.compute_margins(self._min_decay_rates) >= self._min_decay_rates).all():
            raise ConvergenceError("the margin of a pattern fell below min_margin")
        evaluation = self._differentiate(net, relaxation, self.examples)
        self._equilibria = relaxation.result.state
        return evaluation

    def evaluate_next_examples(self, learned: Learned, examples: tuple[Array, ...]) -> Evaluation:
        """Require the margin of the current patterns, then evaluate those fresh ones that are STABLE."""
        self.evaluate_epoch(learned)
        self.examples = examples
        return self._evaluate_new_examples(self._build_net(learned), throw=False)

    def compute_validation_loss(self, learned: Learned, examples: tuple[Array, ...]) -> float:
        """Return the mean loss, or infinity unless every pattern is STABLE."""
        net, (u, y, x0) = self._build_net(learned), examples
        try:
            output = build_relaxation(net, self._relax_stably(net, u, x0), is_batch=True).output
            return float(differentiate_losses(self.method.loss, output, y, np.ones(len(y), bool))[0].mean())
        except ConvergenceError:
            return np.inf

    def compute_final_loss(self, learned: Learned, loss: float) -> float:
        """Return `loss`, since every evaluation is accurate."""
        return loss

    def build_system(self, learned: Learned) -> tuple[System, Array]:
        """Return the system, and the starts, which are not learned."""
        return self._build_net(learned), np.array(self.x0)

    def _build_net(self, learned: Learned) -> System:
        return self.selection.update_system(self.net, convert_to_numpy(learned["parameters"]))

    def compute_traced_loss(self, learned: Learned, batch: tuple[Array, ...]) -> Array:
        """Return the mean loss, or infinity unless every pattern is STABLE."""
        u, y, x0 = batch
        result = relax(self.selection.update_system(self.net, learned["parameters"]), u=u, x0=x0, throw=False)
        loss = compute_losses(self.method.loss, result.output, y).mean()
        return jnp.where((result.status == Status.STABLE).all(), loss, jnp.inf)

    def _compute_min_decay_rate(self, relaxation: EagerRelaxation) -> float:
        flow = relaxation.flow
        if self.min_margin is None:
            return _DEFAULT_MIN_DECAY_RATE / flow.time_scale
        if not flow.is_discrete:
            return self.min_margin
        return np.inf if self.min_margin >= 1 else -np.log1p(-self.min_margin) / flow.tau[0]

    def _allows_warm_start(self, net: System) -> bool:
        """Return whether there is provably only one equilibrium, so that the start does not matter."""
        # Weights seldom shrink in training, so a proof that has failed once is not attempted again.
        self._may_contract = (
            self._may_contract
            and isinstance(net, Network)
            and self.method.name != "unrolled"
            and find_contraction_certificate(bind_concrete_input(net)) is not None
        )
        return self._may_contract

    def _relax_stably(self, net: System, u: Array, start: Array) -> EagerRelaxation:
        relaxation = relax_batch(net, u, start, len(start), self.settings, validates_start=False)
        require_stable(relaxation.result.status)
        return relaxation

    def _differentiate(
        self, net: System, relaxation: EagerRelaxation, batch: tuple[Array, ...]
    ) -> Evaluation:
        result = compute_gradient(net, relaxation, batch[0], batch[1], self.method)
        return Evaluation(result.loss, {"parameters": self.selection.select(result.parameters)})
