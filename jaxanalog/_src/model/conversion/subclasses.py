"""Whether a user's subclass of a Flax layer leaves the product to its parent."""

import contextlib
import inspect
from types import FunctionType

# The reasons for which a weight stays digital, as warnings and errors give them.
OWN_PRODUCT = "its __call__ does not use super().__call__, so it makes its own product"
REWRITTEN = "its kernel is worked out anew in each call; put the result into a plain layer"
UNKNOWN = "this weight is in no dense layer, einsum or convolution of Flax's"


def calls_parent(kind: type, base: type, method: str = "__call__") -> bool:
    """Return whether each class that overrides a method of `base` can reach it through `super`.

    A class can if its override uses `super`, or if a helper does that `base` does not have. If
    that `super` is for another method, the layer's first call is refused as a digital product.
    """

    def uses_super(owner: type) -> bool:
        members = vars(owner).items()
        functions = (inspect.unwrap(f) for name, f in members if is_candidate(name, f))
        return any(inspect.isfunction(f) and _closes_over(f, owner) for f in functions)

    def is_candidate(name: str, member: object) -> bool:
        return inspect.isfunction(member) and (name == method or not hasattr(base, name))

    owners = kind.__mro__[: kind.__mro__.index(base)]
    return all(uses_super(owner) for owner in owners if method in vars(owner))


def _closes_over(function: FunctionType, owner: type) -> bool:
    """Return whether a method's closure has its class, as that of any which uses `super` does."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell's variable may not be assigned yet.
            if cell.cell_contents is owner:
                return True
    return False
