"""Taking over the layers of a model whose code stays as it is."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from flax import linen as nn
from flax.core import FrozenDict

from jaxanalog._src.frontends.linen.layer_kinds import bare_call, twin_of
from jaxanalog._src.frontends.linen.linen_layers import LAYERS
from jaxanalog._src.read.calls import READS

_CURRENT: contextvars.ContextVar["Interception | None"] = contextvars.ContextVar("_", default=None)
_ANALOG_CALLS = [bare_call(kind) for kind in LAYERS]


class Novel:
    """A flag under which `nn.jit` traces every call anew."""

    _numbers = itertools.count()

    def __hash__(self) -> int:
        return next(self._numbers)


def children(module: Any) -> list[Any]:
    """Return the bound submodules that are attributes of a module."""
    attributes = [value for name, value in vars(module).items() if not name.startswith("_parent")]
    found = (leaf for leaf in jax.tree.leaves(attributes) if isinstance(leaf, nn.Module))
    return [child for child in found if child.scope and child.path[:-1] == module.path]


class Interception:
    """Hands each layer within a converted module to `on_layer`, by its path from that module.

    `nn.jit` knows nothing of interceptors, and would reuse a program that was traced under another
    one, or for another path. It does tell scopes apart by their flags, so each gets `flag`.
    """

    def __init__(self, kind: type, prefix: tuple[str, ...], flag: Hashable) -> None:
        self._kind, self._prefix, self._flag = kind, prefix, flag

    def flag(self, module: Any) -> None:
        """Flag a module's scope, and those of its attributes. Later submodules inherit it."""
        for one in (module, *children(module)):
            one.scope.flags = FrozenDict({**one.scope.flags, "jaxanalog": self._flag})

    def on_layer(self, path: str, layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return the output of a layer that has a product."""
        return bare_call(twin_of(type(layer)))(layer, *args, **kwargs)

    def on_module(self, path: str, module: Any) -> None:
        """See any module, after one of its methods."""

    def looks_into(self, path: str) -> bool:
        """Return whether any layer within a module is of interest."""
        return True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Intercept, within this."""
        with _current(self), nn.intercept_methods(self._intercept):
            yield

    def _path(self, module: Any) -> str | None:
        depth = len(self._prefix)
        is_within = module.scope is not None and module.path[:depth] == self._prefix
        return "/".join(module.path[depth:]) if is_within else None

    def _intercept(self, call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        module, method = context.module, context.orig_method.func
        if _CURRENT.get() is not self or context.method_name == "setup":
            return call(*args, **kwargs)
        if module.scope is not None and not module.path and not self._is_own(module):
            with _current(None):  # Another model's `apply`, whose paths start anew.
                return call(*args, **kwargs)
        if (path := self._path(module)) is None:
            return call(*args, **kwargs)

        self.flag(module)
        twin = twin_of(type(module))
        if twin and method in (bare_call(twin), *_ANALOG_CALLS):
            result = self.on_layer(path, module, args, kwargs)
        elif method is bare_call(nn.OptimizedLSTMCell) and self.looks_into(path):
            result = bare_call(nn.LSTMCell)(module, *args, **kwargs)  # It has the same parameters.
        else:
            if isinstance(module, nn.RNN) and READS not in module.split_rngs:
                # The module is a copy that is bound for this call, not the user's own.
                streams: Any = FrozenDict({**module.split_rngs, READS: True})
                object.__setattr__(module, "split_rngs", streams)
            result = call(*args, **kwargs)
        self.on_module(path, module)
        return result

    def _is_own(self, root: Any) -> bool:
        """A lifted class runs as its parent. The unconverted class is another model's."""
        is_unconverted = type(root) is self._kind.__base__
        return not self._prefix and issubclass(self._kind, type(root)) and not is_unconverted


def is_intercepted(module: Any) -> bool:
    """Return whether the module around this one already decides about its layers."""
    current = _CURRENT.get()
    if current is None or current._path(module) is None:
        return False
    return bool(module.path) or current._is_own(module)


@contextlib.contextmanager
def _current(interception: Interception | None) -> Iterator[None]:
    token = _CURRENT.set(interception)
    try:
        yield
    finally:
        _CURRENT.reset(token)
