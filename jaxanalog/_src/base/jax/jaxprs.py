"""Reading, marking and evaluating JAX's programs, in each supported version."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import batching


def batch_at_front(primitive: Primitive) -> None:
    """Make `vmap` give each of a primitive's operands, and its result, a new first axis."""

    def rule(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple:
        pairs = list(zip(operands, axes, strict=True))
        size = next(a.shape[axis] for a, axis in pairs if axis is not None)
        stacked = (batching.bdim_at_front(a, axis, size) for a, axis in pairs)
        return primitive.bind(*stacked, **params), 0

    batching.primitive_batchers[primitive] = rule


def bind(eqn: JaxprEqn, values: Sequence[Any]) -> Sequence[Any]:
    """Evaluate an equation on other values."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def contains(eqn: JaxprEqn, is_sought: Callable[[JaxprEqn], bool]) -> bool:
    """Return whether there is such an equation somewhere inside this one."""
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return any(is_sought(e) or contains(e, is_sought) for e in inner)


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Return the numbers of constants and of carried values, which JAX versions store apart."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def scan_options(eqn: JaxprEqn) -> dict[str, Any]:
    """Return the keywords with which `lax.scan` makes the same loop."""
    return {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
