"""Finding the weight products that a converted model still makes digitally."""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax.interpreter import Dependence, Sources
from jaxanalog._src.base.jax.jaxprs import Cond
from jaxanalog._src.model.conversion.operation_counts import is_array, program_of
from jaxanalog._src.read import tracing_modes
from jaxanalog._src.read.product import OUTLINE

# The reasons for which a product stays digital, as warnings and errors give them.
UNPLACED = (
    "the weight is first changed, multiplied with another parameter or picked by the data, or its"
    " products need it on the tiles in different ways"
)
REWRITTEN = "its kernel is worked out anew in each call; put the result into a plain layer"
UNKNOWN = "this weight is no layer's kernel, and only ja.convert puts bare parameters on tiles"

_DATA = Sources(["<data>"])
"""The one source of whatever depends on the model's inputs. A weight's source is its path."""


def digital_products(
    call: Callable[..., object], state: PyTree, paths: Sequence[str | None], *arguments: PyTree
) -> set[str]:
    """Return the weights that `call(state, *arguments)` multiplies with data, outside any tile.

    `paths` has a name for each leaf of `state` that is to be followed, and None for the others.
    """
    with tracing_modes.outlining(True):
        program = program_of(call, state, *arguments)
    pairs = zip(jax.tree.leaves(state), paths, strict=True)
    weights = [Sources([] if path is None else [path]) for leaf, path in pairs if is_array(leaf)]
    finder = _ProductFinder()
    finder.run(program, weights + [_DATA] * (len(program.invars) - len(weights)))
    return finder.found


class _ProductFinder(Dependence):
    """Follows weights until they meet data. `found` has those that meet it in a product."""

    def __init__(self) -> None:
        super().__init__(
            {
                "dot_general": self._product,
                "conv_general_dilated": self._product,
                "ragged_dot_general": self._product,
                "gather": self._lookup,
                "dynamic_slice": self._lookup,
                "select_n": lambda eqn, operands: [_chosen(operands[0], operands[1:])],
            }
        )
        self.found: set[str] = set()

    def _product(self, eqn: JaxprEqn, operands: list[Sources]) -> None:
        left, right = operands[:2]
        is_scaling = (
            eqn.primitive is lax.dot_general_p and not eqn.params["dimension_numbers"][0][0]
        )
        if _has_data(left) != _has_data(right) and not is_scaling:
            self.found |= right if _has_data(left) else left

    def _lookup(self, eqn: JaxprEqn, operands: list[Sources]) -> list[Sources] | None:
        """A matrix that data picks from a stack, as when an expert is chosen, is still a weight."""
        sizes = eqn.params["slice_sizes"]
        takes_matrices = len(sizes) > 2 and sum(size > 1 for size in sizes) > 1
        return [operands[0] or Sources().union(*operands)] if takes_matrices else None

    def cond(self, cond: Cond, operands: list[Sources]) -> Sequence[Sources]:
        branches = [self.run(branch, operands[1:]) for branch in cond.branches]
        return [_chosen(operands[0], options) for options in zip(*branches, strict=True)]

    def default(self, eqn: JaxprEqn, operands: list[Sources]) -> Sequence[Sources]:
        if any(map(_has_data, operands)) or eqn.params.get("name") == OUTLINE:
            return [_DATA] * len(eqn.outvars)
        return super().default(eqn, operands)


def _chosen(choice: Sources, options: Sequence[Sources]) -> Sources:
    """Return the sources of one of some options. A choice among weights is still a weight."""
    every = Sources().union(*options)
    is_weight = all(options) and not _has_data(every)
    return every if is_weight else _DATA if _has_data(every | choice) else every | choice


def _has_data(sources: Sources) -> bool:
    return sources >= _DATA


def refuse_digital(found: set[str], reasons: Mapping[str, tuple[str, str]]) -> None:
    """Refuse the first weight that `digital_products` found, if there is one.

    `reasons` has each weight's selector, and why the weight is on no tile.
    """
    for path in sorted(found):
        selector, reason = reasons[path]
        raise ValueError(
            f"the product with {path} would stay digital: {reason}. Make it with a layer that"
            f" converts, or keep it digital with rules=[({selector!r}, None)]"
        )
