"""Associative memories.

`storage` and `recall` hold the public interface. `dataset`, `coding` and `corruption` convert the user's
patterns to signals, `networks/` builds a network that stores them, and `auditing/` measures its recall.
"""

from ctrnn.memory.recall import Recall
from ctrnn.memory.settings import MemoryTraining
from ctrnn.memory.storage import Memory, StorageWarning, store

__all__ = ["Memory", "MemoryTraining", "Recall", "StorageWarning", "store"]
