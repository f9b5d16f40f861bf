"""Checks of a user's own class of device or memory, made when an object of it is built.

Methods are only traced, so nothing is compiled or computed. Without these checks a slip would
surface deep inside a compiled training step.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Mapping, Sequence, Set
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config

_TRIAL_SHAPE = (3, 5)
_DEVICE_SIGNATURES = {
    "response": ("w", "own"),
    "parameters": ("key", "shape"),
    "hidden_states": (),
    "advance": ("w", "own", "is_up"),
    "noise": ("w", "own", "step", "is_up"),
}
_SHARED_NAMES = ("step_up", "step_down", "w_min", "w_max")
_RESERVED_NAMES = {
    *_SHARED_NAMES,
    *("w", "reference", "symmetry_point", "reset_value", "decay_rate", "diffusion", "write_error"),
    *("drift_exponent", "drift_seconds", "drift_start", "drift_end", "pulses_up", "pulses_down"),
}


class _TrialArrays(dict[str, object]):
    """The `own` of a method under trial, which suggests a remedy for a misspelt name."""

    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(f"own has no {name!r}; {checks.suggest(name, self)}")


def is_built_in(model: Config) -> bool:
    """Return whether a device's or a memory's class is the package's, which its tests check."""
    return type(model).__module__.startswith(f"{__package__}.")


def check_fields(model: Config, class_variables: Set[str]) -> None:
    """Raise unless a class that declares fields is a dataclass, and the fields can be hashed."""
    kind = type(model)
    declared = set(inspect.get_annotations(kind)) - class_variables
    if declared and "__dataclass_fields__" not in vars(kind):
        raise TypeError(
            f"{kind.__name__} declares {min(declared)}, but is not a dataclass; decorate it with"
            " @dataclasses.dataclass(frozen=True, kw_only=True)"
        )
    try:
        hash(model)
    except TypeError as error:
        raise TypeError(
            f"{kind.__name__} has a field that is not hashable ({error}); use numbers and tuples"
        ) from None


def check_signatures(model: Config, signatures: Mapping[str, Sequence[str]]) -> None:
    """Raise unless each method that is named takes the arguments that are listed for it."""
    for method, arguments in signatures.items():
        try:
            inspect.signature(getattr(model, method)).bind(*arguments)
        except TypeError:
            wanted = ", ".join(("self", *arguments))
            raise TypeError(
                f"{type(model).__name__}.{method} has the wrong signature; define"
                f" {method}({wanted})"
            ) from None


def call_traced(model: Config, method: str, *arguments: object) -> object:
    """Call a method on traced arrays, and name the remedy if JAX cannot trace it."""
    try:
        return getattr(model, method)(*arguments)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{type(model).__name__}.{method} cannot be compiled ({type(error).__name__});"
            " use jax.numpy, with jnp.where in place of if"
        ) from error


def check_device_methods(device: Config) -> None:
    """Raise unless a device's methods take the right arguments, and give the right results."""
    check_signatures(device, _DEVICE_SIGNATURES)
    arrays = (jax.ShapeDtypeStruct(_TRIAL_SHAPE, dtype) for dtype in (jnp.float32, bool))
    jax.eval_shape(functools.partial(_check_results, device), jax.random.key(0), *arrays)


def _check_results(device: Config, key: Array, w: Array, is_up: Array) -> None:
    """Call each method of a user's device, and raise unless its names and shapes are right."""
    family = type(device).__name__
    call = functools.partial(call_traced, device)
    drawn = _by_name(f"{family}.parameters", call("parameters", key, w.shape), _RESERVED_NAMES)
    for name, value in drawn.items():
        _check_shape(f"{family}.parameters gives {name}", value)
    taken = _RESERVED_NAMES | drawn.keys()
    hidden = _by_name(f"{family}.hidden_states", call("hidden_states"), taken)
    for name, value in hidden.items():
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(
                f"{family}.hidden_states gives {name} as {checks.describe(value)};"
                " use one finite number, the value that every device starts from"
            )
    own = _TrialArrays(dict.fromkeys([*_SHARED_NAMES, *hidden], w) | drawn)
    steps = call("response", w, own)
    if not isinstance(steps, tuple | list) or len(steps) != 2:
        raise TypeError(f"{family}.response returns {checks.describe(steps)}; return (up, down)")
    for name, step in zip(("up", "down"), steps, strict=True):
        _check_shape(f"{family}.response gives {name}", step, may_be_scalar=True)
    noise = call("noise", w, own, w, is_up)
    _check_shape(f"{family}.noise gives its result", noise, may_be_scalar=True)
    after = _by_name(f"{family}.advance", call("advance", w, own, is_up), set())
    if after.keys() != hidden.keys():
        raise ValueError(
            f"{family}.advance returns {sorted(after)}, but hidden_states names {sorted(hidden)};"
            " return a new value for each"
        )
    for name, value in after.items():
        _check_shape(f"{family}.advance gives {name}", value, may_be_scalar=True)


def _by_name(method: str, result: object, taken: Set[str]) -> dict[str, object]:
    """Return a method's result, if it is a dict whose keys are identifiers that are not taken."""
    if not isinstance(result, dict):
        raise TypeError(f"{method} returns {checks.describe(result)}; return a dict by name")
    for name in result:
        if not isinstance(name, str) or not name.isidentifier() or name in taken:
            raise ValueError(f"{method} uses the name {name!r}; choose an identifier not yet taken")
    return result


def _check_shape(what: str, value: object, may_be_scalar: bool = False) -> None:
    shape = () if isinstance(value, numbers.Real) else getattr(value, "shape", None)
    if shape != _TRIAL_SHAPE and not (may_be_scalar and shape == ()):
        found = checks.describe(value) if shape is None else f"shape {shape}"
        raise ValueError(
            f"{what} with {found} for devices of shape {_TRIAL_SHAPE}; give one value for each"
            " device"
        )
