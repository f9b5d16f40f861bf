"""A primitive that ties a weight gradient to the rows that it was summed from.

It returns its first operand, so plain `jax.grad` sees the ordinary gradient. `ja.grad` finds it
in the backward pass and keeps the other operands.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxanalog._src.base.jax.jaxprs import batch_at_front
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.traces.layer_inputs import Inputs
from jaxanalog._src.traces.row_batches import Rows, dense

outer_p = Primitive("analog_outer")


def outer(
    x: Inputs, d: Array, mask: Array | None, layout: Layout, precision: lax.PrecisionLike
) -> Array:
    """Return the gradient of a kernel that had inputs `x` and errors `d`."""
    operands, tree = jax.tree.flatten((x, d, mask))
    gradient = dense(x.rows(layout, 0), d, mask, layout, precision)
    return outer_p.bind(gradient, *operands, tree=tree, layout=layout)


def rows_of(operands: Sequence[Array], tree: Any, layout: Layout) -> Rows:
    """Return the rows among the primitive's operands."""
    x, d, mask = jax.tree.unflatten(tree, operands[1:])
    return Rows.of(x, d, mask, layout)


def _first(gradient: Any, *rows: Any, **params: Any) -> Any:
    return gradient


outer_p.def_impl(_first)
outer_p.def_abstract_eval(_first)
mlir.register_lowering(outer_p, lambda context, gradient, *rows, **params: [gradient])
batch_at_front(outer_p)
ad.primitive_jvps[outer_p] = lambda primals, tangents, **params: (primals[0], tangents[0])
