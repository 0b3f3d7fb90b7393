"""The data of a memory. The audit depends on this class, and `storage.Memory` on the audit."""

import dataclasses

import numpy as np

from ctrnn.core.status import Status
from ctrnn.equilibrium import Relaxation, relax
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.settings import MemoryTraining, StoreSettings
from ctrnn.systems.network import Network


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BaseMemory:
    """A network with the patterns and the settings from which it was built."""

    network: Network
    dataset: PatternDataset
    settings: StoreSettings
    stored: np.ndarray
    training: MemoryTraining | None = None

    @property
    def patterns(self) -> np.ndarray:
        """The patterns as they were given."""
        return self.dataset.patterns

    @property
    def targets(self) -> np.ndarray | None:
        """The targets as they were given, or None for an auto-associative memory."""
        return self.dataset.targets

    @property
    def hidden(self) -> int:
        """The number of units that are not outputs."""
        return self.network.size - (self.network.output_size if self.network.readout is None else 0)


def relax_and_classify(
    net: Network, dataset: PatternDataset, u: np.ndarray, x0: np.ndarray | None
) -> tuple[Relaxation, np.ndarray]:
    """Return the relaxation of a batch, and the target class of each stable equilibrium, or -1."""
    relaxation = relax(net, u=u, x0=x0, throw=False)
    classes = dataset.classify_outputs(relaxation.output)
    return relaxation, np.where(relaxation.status == Status.STABLE, classes, -1)
