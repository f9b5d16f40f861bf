"""An einsum with a weight, as a matrix product.

The kernel's axes that are summed are the rows. Those that the inputs and the outputs both have are
groups, each with tiles of its own, and the others are each group's columns.
"""

import dataclasses
import math
import re
import string
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.layout import Axes
from jaxanalog._src.read.product import Weights

_EQUATION = re.compile(r"([a-zA-Z.]*),([a-zA-Z]+)->([a-zA-Z.]*)")


@dataclasses.dataclass(frozen=True)
class Equation:
    """The labels of the inputs, the kernel and the outputs. The first and last may hold "..."."""

    inputs: str
    kernel: str
    outputs: str

    @classmethod
    def of(cls, text: str, shape: Sequence[int]) -> "Equation":
        """Check and parse the text of an equation, for a kernel of this shape."""
        found = _EQUATION.fullmatch(text.replace(" ", "")) if isinstance(text, str) else None
        if found is None or len(found[2]) != len(shape):
            raise ValueError(
                f"einsum_str is {text!r}; write 'inputs,kernel->outputs', with a letter for each"
                f" axis of the kernel, whose shape is {tuple(shape)}"
            )
        x, w, y = (part.replace("...", ".") for part in found.groups())
        is_lone = (set(x) - set(w + y)) | (set(w) - set(x + y)) | (set(y) - set(x + w + "."))
        if is_lone or any(len(set(part)) < len(part) for part in (x, w, y)):
            raise ValueError(
                f"einsum_str is {text!r}, which takes a diagonal or sums one operand alone, and so"
                " is no matrix product; do that outside the layer"
            )
        return cls(x, w, y)

    @classmethod
    def general(
        cls, rank: int, axis: Sequence[int], batch: Sequence[int], outputs: int
    ) -> "Equation":
        """Return the equation of Flax's general dense layer, on inputs of this rank."""
        if not all(-rank <= i < rank for i in (*axis, *batch)):
            raise ValueError(f"inputs has {rank} axes; this layer sums over axes {tuple(axis)}")
        x, new = string.ascii_letters[:rank], string.ascii_letters[rank : rank + outputs]
        summed, shared = ("".join(sorted(x[i] for i in axes)) for axes in (axis, batch))
        free = "".join(label for label in x if label not in summed + shared)
        return cls(x, shared + summed + new, shared + free + new)

    @property
    def _summed(self) -> str:
        return "".join(label for label in self.kernel if label not in self.outputs)

    @property
    def _biased(self) -> str:
        """The kernel's other axes, in the order of the outputs and so of a bias."""
        return "".join(label for label in self.outputs if label in self.kernel)

    @property
    def _shared(self) -> str:
        return "".join(label for label in self._biased if label in self.inputs)

    @property
    def _columns(self) -> str:
        return self._shared + "".join(c for c in self._biased if c not in self.inputs)

    @property
    def axes(self) -> Axes:
        """The kernel's rows and columns."""
        return Axes(
            *(tuple(map(self.kernel.index, part)) for part in (self._summed, self._columns))
        )

    @property
    def has_bias_in_order(self) -> bool:
        """Whether a bias runs through the columns in their order."""
        return self._biased == self._columns

    def groups(self, shape: Sequence[int]) -> int:
        """Return the number of groups in a kernel of this shape."""
        return math.prod(shape[self.kernel.index(label)] for label in self._shared)

    def bias_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the bias that goes with a kernel of this shape."""
        return tuple(shape[self.kernel.index(label)] for label in self._biased)

    def spelled(self, rank: int) -> "Equation":
        """Return the equation with "..." replaced by labels, for inputs of this rank."""
        more = "".join(chr(0x100 + i) for i in range(rank - len(self.inputs) + 1))
        more = more if "." in self.inputs else ""
        return Equation(
            self.inputs.replace(".", more), self.kernel, self.outputs.replace(".", more)
        )


def _transposed(a: Array, old: str, new: str) -> Array:
    return a.transpose([old.index(label) for label in new])


def einsum(inputs: ArrayLike, weights: Weights, equation: Equation) -> Array:
    """Return the einsum of the inputs and a kernel, as a matrix product on tiles."""
    x, shape = jnp.asarray(inputs), weights.crossbar.kernel.shape
    full, sizes = equation.spelled(x.ndim), dict(zip(equation.kernel, shape, strict=True))
    given = dict(zip(full.inputs, x.shape, strict=False))
    if len(full.inputs) != x.ndim or any(sizes.get(c, n) != n for c, n in given.items()):
        wanted = ("..." if c == "." else str(sizes.get(c, "any")) for c in equation.inputs)
        raise ValueError(f"inputs has shape {x.shape}; this layer takes [{', '.join(wanted)}]")
    free = "".join(label for label in full.inputs if label not in sizes)
    batch = [given[label] for label in free]
    rows = _transposed(x, full.inputs, free + full._shared + full._summed)
    if weights.bias is not None:
        bias = weights.bias.reshape(full.bias_shape(shape))
        weights = weights._replace(bias=_transposed(bias, full._biased, full._columns))
    counts = map(len, (free, full._shared, full._summed))
    y = weights.apply(meshes.merged(rows, *counts), batch[0] if batch else 1)
    y = meshes.unmerged(y, rows, len(free))
    y = y.reshape((*batch, *(sizes[label] for label in full._columns)))
    return _transposed(y, free + full._columns, full.outputs)
