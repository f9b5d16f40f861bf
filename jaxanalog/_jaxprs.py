"""Reading and evaluating JAX's programs, in each supported version."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params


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
