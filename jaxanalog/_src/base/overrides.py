"""Traced numbers in place of a config's continuous fields, so one program serves all values."""

import copy
from collections.abc import Mapping
from typing import TypeGuard, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config

C = TypeVar("C", bound=Config)
_TESTS = {"at_least": jnp.greater_equal, "above": jnp.greater, "at_most": jnp.less_equal}


def is_on(size: float | None) -> TypeGuard[float]:
    """Return whether an effect of this size, which may be traced, has to be computed."""
    return size is not None and (not isinstance(size, float) or size != 0)


def _owner(config: Config, path: str) -> tuple[Config, str]:
    """Return the config that has a path's last field, and that field's name."""
    name, dot, rest = path.partition(".")
    config._refuse_unknown([path], ValueError)
    if not dot:
        return config, name
    if not isinstance(part := getattr(config, name), Config):
        raise ValueError(f"{path} is not a setting, since {name} is {part!r}; set {name} first")
    try:
        return _owner(part, rest)
    except ValueError as error:
        raise ValueError(f"{name}.{error}") from None


def is_continuous(config: Config, path: str) -> bool:
    """Return whether the field at a dotted path can be traced."""
    owner, name = _owner(config, path)
    return "limits" in owner.__dataclass_fields__[name].metadata


def value_at(config: Config, path: str) -> object:
    """Return the field at a dotted path."""
    return getattr(*_owner(config, path))


def checked(config: Config, path: str, value: object) -> Array:
    """Return the float32 that overrides a field. A traced value beyond the limits becomes NaN."""
    if not is_continuous(config, path):
        raise ValueError(f"{path} shapes the compiled program; change it with configure")
    owner, name = _owner(config, path)
    if not getattr(owner, name):
        raise ValueError(
            f"{path} is {getattr(owner, name)}, so its effect is not compiled; give it a value in"
            " the config first"
        )
    config.replace({path: 0.999 * getattr(owner, name)})  # This refuses a field that is idle.
    limits = owner.__dataclass_fields__[name].metadata["limits"]
    if not checks.is_traced(value):
        return jnp.asarray(checks.number(path, value, **limits), jnp.float32)
    value = jnp.asarray(value)
    if value.ndim:
        raise ValueError(f"{path} is {checks.describe(value)}; use one number")
    is_valid = jnp.isfinite(value)
    for test, limit in limits.items():
        is_valid &= _TESTS[test](value, limit)
    return jnp.where(is_valid, jnp.float32(value), jnp.nan)


def overridden(config: C, values: Mapping[str, object], prefix: str = "") -> C:
    """Return a copy of a config with the values whose dotted paths start with `prefix`.

    The copy holds arrays, so it is not checked and cannot be hashed.
    """
    for path, value in values.items():
        name, dot, rest = path.removeprefix(prefix).partition(".")
        if path.startswith(prefix) and getattr(config, name, None) is not None:
            config = copy.copy(config)
            new = overridden(getattr(config, name), {rest: value}) if dot else value
            object.__setattr__(config, name, new)
    return config
