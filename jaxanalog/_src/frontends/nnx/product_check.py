"""Making a converted model refuse a weight product that it would make digitally.

NNX's `convert` sees no inputs. So the user's modules, and those with a weight that stayed digital,
look at their traced program when they are first called.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxanalog._src.frontends.nnx import module_graph
from jaxanalog._src.frontends.nnx.class_swaps import become
from jaxanalog._src.frontends.nnx.nnx_base import OnTiles
from jaxanalog._src.frontends.nnx.nnx_layers import TWINS, twin_of
from jaxanalog._src.frontends.nnx.variables import AnalogParam
from jaxanalog._src.model.conversion import digital_products
from jaxanalog._src.model.conversion.operation_counts import is_array
from jaxanalog._src.model.conversion.tile_rules import DigitalLayerWarning, joined

_IS_WITHIN = contextvars.ContextVar("is_within_a_watched_call", default=False)
_passed: set[int] = set()
"""The hashes of the calls that have been looked at."""


def watch(model: Any, stuck: Mapping[str, str]) -> None:
    """Watch the model's analog kernels, and the weights that stayed digital for these reasons."""
    found, variables = module_graph.modules(model), module_graph.parameters(model)
    reasons = {id(variables[path]): (path, why) for path, why in stuck.items() if path in variables}
    excluded = set()
    for path, module in found.items():
        if twin := twin_of(module):
            kernel = id(getattr(module, TWINS[twin]._KERNEL))
            if isinstance(module, OnTiles) or path in stuck:
                reasons.setdefault(kernel, (path, stuck.get(path, digital_products.READ_DIRECTLY)))
            else:
                excluded.add(kernel)

    for module in found.values():
        own = {
            path: reasons[id(variable)]
            for path, variable in module_graph.parameters(module).items()
            if id(variable) in reasons.keys() - excluded
        }
        is_plain = type(module).__module__.startswith(("flax.", "jaxanalog."))
        is_owner = any(selector in stuck for selector, _ in own.values()) and not _is_list(module)
        if own and (is_owner or not is_plain):
            become(module, _watching(type(module)))
            module._watched = nnx.static(tuple(own.items()))  # type: ignore[attr-defined]


def _is_list(module: Any) -> bool:
    return isinstance(module, nnx.Sequential | nnx.List | nnx.Dict)


def unwatch(model: Any) -> None:
    """Undo `watch`."""
    for module in module_graph.modules(model).values():
        if "_unwatched" in vars(type(module)):
            become(module, vars(type(module))["_unwatched"])
            del module._watched  # type: ignore[attr-defined]


@functools.cache
def _watching(kind: Any) -> type:
    """Return the subclass whose public methods are checked."""
    methods = {
        name: _checked(getattr(kind, name))
        for owner in kind.__mro__[: kind.__mro__.index(nnx.Module)]
        for name, value in vars(owner).items()
        if name == "__call__" or not name.startswith("_")
        if callable(value) and hasattr(value, "__get__") and not isinstance(value, staticmethod)
        if callable(getattr(kind, name))
    }

    def reduced(self: Any, protocol: int) -> tuple:
        return _blank, (kind,), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    names |= {"__doc__": kind.__doc__, "__reduce_ex__": reduced, "_unwatched": kind}
    options = {} if getattr(kind, "_pytree__is_pytree", True) else {"pytree": False}
    return type(kind)(kind.__name__, (kind,), methods | names, **options)


def _blank(kind: type) -> Any:
    """Return what a pickle of a watched module is loaded into."""
    return object.__new__(_watching(kind))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _IS_WITHIN.get():
            return method(module, *args, **kwargs)
        token = _IS_WITHIN.set(True)
        try:
            obstacle = _check(method, module, args, kwargs)
            if obstacle is None:
                return method(module, *args, **kwargs)
        finally:
            _IS_WITHIN.reset(token)
        result = method(module, *args, **kwargs)  # The modules within it check themselves.
        warnings.warn(
            f"{method.__qualname__} cannot be traced ({obstacle}), so a weight product that it"
            " makes itself would stay digital unnoticed; make it work under nnx.jit",
            DigitalLayerWarning,
            stacklevel=2,
        )
        return result

    return call


def _check(method: Callable[..., Any], module: Any, args: tuple, kwargs: dict) -> str | None:
    """Refuse a call's digital products. If it cannot be traced, return the kind of the error."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    if not any(map(is_array, leaves)):
        return None
    reasons = dict(vars(module).get("_watched", ()))
    kinds = [a.shape if is_array(a) else a if isinstance(a, bool | str) else None for a in leaves]
    try:
        graph, state = nnx.split(module)
        if (signature := hash((method, graph, structure, *kinds))) in _passed:
            return None

        def call(state: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            method(nnx.merge(graph, state, copy=True), *args, **kwargs)

        paths = [
            joined(path) if _is_followed(variable, reasons.get(joined(path))) else None
            for path, variable in nnx.to_flat_state(state)
            for _ in jax.tree.leaves(variable)
        ]
        found = digital_products.digital_products(call, state, paths, args, kwargs)
    except Exception as error:  # The real call raises it again, unless it only needs values.
        return type(error).__name__
    digital_products.refuse_digital(found, reasons)
    _passed.add(signature)
    return None


def _is_followed(variable: Any, reason: tuple[str, str] | None) -> bool:
    """A layer that has been made digital again since the conversion is not."""
    if reason is None:
        return False
    return reason[1] != digital_products.READ_DIRECTLY or isinstance(variable, AnalogParam)
