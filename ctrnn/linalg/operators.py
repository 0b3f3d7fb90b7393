"""Linear operators: the form in which algorithms receive weights and Jacobians.

Every operator is a pytree. NumPy arguments give NumPy results, and JAX arguments JAX results.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from ctrnn.core.records import pytree_dataclass, static_field

# XLA copies the right operand of each product. Above this size the vectors are the cheaper operand to copy.
_MAX_RIGHT_OPERAND_SIZE = 256


class LinearOperator(abc.ABC):
    """A square matrix A (N, N), or a batch of them with one for each pattern."""

    @abc.abstractmethod
    def multiply_vectors(self, vectors: Array) -> Array:
        """Return A v for each vector v along the last axis of `vectors`."""

    @abc.abstractmethod
    def transpose(self) -> "LinearOperator":
        """Return Aᵀ, without copying the entries."""

    @abc.abstractmethod
    def build_matrix(self) -> Array:
        """Return the dense matrix, of shape (..., N, N)."""


class WeightOperator(LinearOperator):
    """One operator whose entries are stored, so that bounds on them are cheap."""

    entries: Array
    """The stored entries, in no particular layout."""

    @abc.abstractmethod
    def transpose(self) -> Self:
        """Return Aᵀ, without copying the entries."""

    @abc.abstractmethod
    def map_entries(self, function: Callable[[Array], Array]) -> Self:
        """Apply an elementwise `function` that maps zero to zero, such as `abs` or a cast."""

    @abc.abstractmethod
    def compute_row_norms(self, order: int) -> Array:
        """Return the 1-norm or the 2-norm of each row, of shape (N,)."""

    def optimize_layout(self) -> Self:
        """Return the same operator in the layout that products read fastest. Call it before a loop."""
        return self


@pytree_dataclass
class DenseOperator(WeightOperator):
    """A dense matrix, or the transpose of one."""

    entries: Array
    is_transposed: bool = static_field(default=False)

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return A v for all vectors in one product, in the dtype of `vectors`."""
        if isinstance(vectors, np.ndarray) and isinstance(self.entries, np.ndarray):
            return vectors @ self.build_matrix().T
        entries, last_axis = self.entries.astype(vectors.dtype), (vectors.ndim - 1,)
        precision = get_product_precision()
        if self.is_transposed or len(entries) <= _MAX_RIGHT_OPERAND_SIZE:
            axes = ((last_axis, (0 if self.is_transposed else 1,)), ((), ()))
            return jax.lax.dot_general(vectors, entries, axes, precision=precision)
        product = jax.lax.dot_general(entries, vectors, (((1,), last_axis), ((), ())), precision=precision)
        # Without the barrier XLA swaps the operands back.
        return jnp.moveaxis(jax.lax.optimization_barrier(product), 0, -1)

    def transpose(self) -> Self:
        """Return Aᵀ, without copying the entries."""
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def build_matrix(self) -> Array:
        """Return a view of the entries."""
        return self.entries.T if self.is_transposed else self.entries

    def map_entries(self, function: Callable[[Array], Array]) -> Self:
        """Apply an elementwise `function`."""
        return dataclasses.replace(self, entries=function(self.entries))

    def compute_row_norms(self, order: int) -> Array:
        """Return the 1-norm or the 2-norm of each row."""
        matrix = self.build_matrix()
        return abs(matrix).sum(axis=1) if order == 1 else (matrix**2).sum(axis=1) ** 0.5

    def optimize_layout(self) -> Self:
        """Store the entries so that `multiply_vectors` contracts their fastest axis."""
        if self.is_transposed == (len(self.entries) <= _MAX_RIGHT_OPERAND_SIZE):
            return self
        entries = jax.lax.optimization_barrier(self.entries.T)
        return dataclasses.replace(self, entries=entries, is_transposed=not self.is_transposed)
