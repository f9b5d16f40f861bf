"""What a user's subclass of a Flax layer does with its parent's product."""

import inspect
from collections.abc import Iterator
from types import CodeType

OWN_PRODUCT = "its __call__ does not use super().__call__, so it makes its own product"
REWRITTEN = "its kernel is worked out anew in each call; put the result into a plain layer"
UNKNOWN = "this weight is in no dense layer, einsum or convolution of Flax's"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def calls_parent(kind: type, base: type, method: str = "__call__") -> bool:
    """Return whether every class that overrides a method of `base` can reach it through `super`."""

    def has_super_call(owner: type) -> bool:
        functions = (inspect.unwrap(f) for f in vars(owner).values() if inspect.isfunction(f))
        codes = (code for f in functions if hasattr(f, "__code__") for code in _codes(f.__code__))
        return any({"super", method} <= set(code.co_names) for code in codes)

    owners = kind.__mro__[: kind.__mro__.index(base)]
    return all(has_super_call(owner) for owner in owners if method in vars(owner))
