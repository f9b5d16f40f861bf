"""Finding the weight products that a converted model still makes digitally."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.jax import tracing_modes
from jaxanalog._src.base.jax.walks import Marks, marked
from jaxanalog._src.model.conversion.operation_counts import is_array, program_of
from jaxanalog._src.read.product import OUTLINE

READ_DIRECTLY = "the model's code reads this kernel itself, and does not call its layer"

_DATA = Marks([None])
"""The mark of what depends on the inputs. A weight's mark is its path."""
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_LOOKUPS = (lax.gather_p, lax.dynamic_slice_p)


def digital_products(
    call: Callable[..., Any], state: Any, paths: Sequence[str | None], *arguments: Any
) -> set[str]:
    """Return the weights that `call(state, *arguments)` multiplies with data, outside any tile.

    `paths` has a name for each leaf of `state` that is to be followed, and None for the others.
    """
    with tracing_modes.outlining(True):
        program = program_of(call, state, *arguments)
    pairs = zip(jax.tree.leaves(state), paths, strict=True)
    marks = [Marks() if path is None else Marks([path]) for leaf, path in pairs if is_array(leaf)]
    found: set[str] = set()

    def follow(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
        has_data = [None in operand for operand in operands]
        if eqn.primitive.name in _PRODUCTS and has_data[0] != has_data[1]:
            found.update(operands[has_data[0]])
        if eqn.primitive in _LOOKUPS and _takes_matrices(eqn):  # As when an expert is chosen.
            return operands[0] if operands[0] else Marks().union(*operands)
        is_data = any(has_data) or eqn.params.get("name") == OUTLINE
        return _DATA if is_data else Marks().union(*operands)

    marked(follow, program, marks + [_DATA] * (len(program.in_avals) - len(marks)))
    return found


def _takes_matrices(eqn: JaxprEqn) -> bool:
    sizes = eqn.params["slice_sizes"]
    return len(sizes) > 2 and sum(size > 1 for size in sizes) > 1


def refuse_digital(found: set[str], reasons: Mapping[str, tuple[str, str]]) -> None:
    """Refuse such products. `reasons` gives each weight's selector, and why it is on no tile."""
    for path in sorted(found):
        selector, reason = reasons[path]
        raise ValueError(
            f"the product with {path} would stay digital: {reason}. Make it with a layer that"
            f" converts, or keep it digital with rules=[({selector!r}, None)]"
        )
