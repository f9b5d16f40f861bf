"""Checks of a user's device class, made when a device is built and without running it."""

import inspect
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxanalog._src.base import checks

_SHAPE = (3, 5)
_SIGNATURES = {
    "response": ("w", "own"),
    "parameters": ("key", "shape"),
    "hidden_states": (),
    "advance": ("w", "own", "is_up"),
    "noise": ("w", "own", "step", "is_up"),
}
_SHARED = ("step_up", "step_down", "w_min", "w_max")
_RESERVED = {
    *_SHARED,
    *("w", "reference", "symmetry_point", "reset_value", "decay_rate", "diffusion", "write_error"),
    *("drift_exponent", "drift_seconds", "drift_start", "drift_end", "pulses_up", "pulses_down"),
}


class _Names(dict):
    """What a method gets as `own`, with a clear error for a name that is not there."""

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"own has no {name!r}; {checks.suggest(name, self)}")


def check_methods(device: Any) -> None:
    """Raise unless the methods have the right arguments, and return the right names and shapes."""
    kind = type(device)
    _check_class(device)
    for method, arguments in _SIGNATURES.items():
        try:
            inspect.signature(getattr(device, method)).bind(*arguments)
        except TypeError:
            wanted = ", ".join(("self", *arguments))
            raise TypeError(
                f"{kind.__name__}.{method} has the wrong signature; define {method}({wanted})"
            ) from None

    def call(method: str, *arguments: Any) -> Any:
        try:
            return getattr(device, method)(*arguments)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{kind.__name__}.{method} cannot be compiled ({type(error).__name__});"
                " use jax.numpy, with jnp.where in place of if"
            ) from error

    def trace(key: jax.Array, w: jax.Array, is_up: jax.Array) -> None:
        drawn = _named(f"{kind.__name__}.parameters", call("parameters", key, _SHAPE), _RESERVED)
        for name, value in drawn.items():
            _check_array(f"{kind.__name__}.parameters gives {name}", value)
        taken = _RESERVED | drawn.keys()
        hidden = _named(f"{kind.__name__}.hidden_states", call("hidden_states"), taken)
        for name, value in hidden.items():
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise ValueError(
                    f"{kind.__name__}.hidden_states gives {name} as {checks.describe(value)};"
                    " use one finite number, the value that every device starts from"
                )
        own = _Names(dict.fromkeys([*_SHARED, *hidden], w) | drawn)
        steps = call("response", w, own)
        if not isinstance(steps, tuple | list) or len(steps) != 2:
            raise TypeError(
                f"{kind.__name__}.response returns {checks.describe(steps)}; return (up, down)"
            )
        for name, step in zip(("up", "down"), steps, strict=True):
            _check_array(f"{kind.__name__}.response gives {name}", step, may_be_scalar=True)
        noise = call("noise", w, own, w, is_up)
        _check_array(f"{kind.__name__}.noise gives its result", noise, may_be_scalar=True)
        after = _named(f"{kind.__name__}.advance", call("advance", w, own, is_up), set())
        if after.keys() != hidden.keys():
            raise ValueError(
                f"{kind.__name__}.advance returns {sorted(after)}, but hidden_states names"
                f" {sorted(hidden)}; return a new value for each"
            )
        for name, value in after.items():
            _check_array(f"{kind.__name__}.advance gives {name}", value, may_be_scalar=True)

    arrays = (jax.ShapeDtypeStruct(_SHAPE, dtype) for dtype in (jnp.float32, bool))
    jax.eval_shape(trace, jax.random.key(0), *arrays)


def _check_class(device: Any) -> None:
    kind = type(device)
    declared = set(inspect.get_annotations(kind)) - {"shortcut"}
    if declared and "__dataclass_fields__" not in vars(kind):
        raise TypeError(
            f"{kind.__name__} declares {min(declared)}, but is not a dataclass; decorate it with"
            " @dataclasses.dataclass(frozen=True, kw_only=True)"
        )
    try:
        hash(device)
    except TypeError as error:
        raise TypeError(
            f"{kind.__name__} has a field that is not hashable ({error}); use numbers and tuples"
        ) from None
    if kind.shortcut is not None:
        options = ("constant", "linear", "smooth")
        checks.choice(f"{kind.__name__}.shortcut", kind.shortcut, options=options)
    if device.cycle_noise is None and "noise" in vars(kind):
        raise ValueError(
            f"cycle_noise is None, so {kind.__name__}.noise would do nothing; set it to 1, or to 0"
            " for no noise"
        )


def _named(source: str, values: Any, taken: set[str]) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise TypeError(f"{source} returns {checks.describe(values)}; return a dict by name")
    for name in values:
        if not isinstance(name, str) or not name.isidentifier() or name in taken:
            raise ValueError(f"{source} uses the name {name!r}; choose an identifier not yet taken")
    return values


def _check_array(what: str, value: Any, may_be_scalar: bool = False) -> None:
    shape = () if isinstance(value, numbers.Real) else getattr(value, "shape", None)
    if shape != _SHAPE and not (may_be_scalar and shape == ()):
        found = checks.describe(value) if shape is None else f"shape {shape}"
        raise ValueError(
            f"{what} with {found} for devices of shape {_SHAPE}; give one value for each device"
        )
