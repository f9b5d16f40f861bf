"""The marker that ties a weight gradient to the rows that it was summed from.

The marker returns its first operand, so plain `jax.grad` sees the ordinary gradient. `ja.grad`
finds the marker in the backward pass, and keeps the other operands.
"""

from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.jax.jaxprs import Marker
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.traces.layer_inputs import Inputs
from jaxanalog._src.traces.row_batches import Rows, dense

OUTER = Marker("outer")


def outer(
    x: Inputs, d: Array, mask: Array | None, layout: Layout, precision: lax.PrecisionLike
) -> Array:
    """Return the gradient `x.T @ d` of a kernel, marked with its inputs `x` and errors `d`."""
    operands, tree = jax.tree.flatten((x, d, mask))
    gradient = dense(x.rows(layout, 0), d, mask, layout, precision)
    return OUTER(gradient, *operands, tree=tree, layout=layout)


def marked_rows(eqn: JaxprEqn, operands: Sequence[Array]) -> Rows:
    """Return the rows among the operands of an `OUTER` equation."""
    x, d, mask = jax.tree.unflatten(eqn.params["tree"], operands[1:])
    with eqn.ctx.manager:
        return Rows.of(x, d, mask, eqn.params["layout"])
