"""A model's class, with some of its layers on tiles."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import linen as nn

from jaxanalog._src.frontends.linen import lifts
from jaxanalog._src.frontends.linen.intercept import Interception, Novel, children, is_intercepted
from jaxanalog._src.frontends.linen.linen_base import on_tiles
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.traces.analog_weight import is_analog


class Plan(NamedTuple):
    """Which layers are analog. All others are digital.

    Attributes:
        tiles: Each one's path and tile.
        lifted: The path of each in a lifted transformation, and whether its steps share a kernel.
        has_analog_classes: Whether the class by itself makes analog layers.
    """

    tiles: tuple[tuple[str, TileConfig], ...] = ()
    lifted: tuple[tuple[str, bool], ...] = ()
    has_analog_classes: bool = True

    def within(self, path: str) -> "Plan":
        """Return the plan of a submodule."""

        def part(pairs: tuple) -> tuple:
            kept = (pair for pair in pairs if f"{pair[0]}/".startswith(f"{path}/"))
            return tuple((name[len(path) + 1 :], value) for name, value in kept)

        return self._replace(tiles=part(self.tiles), lifted=part(self.lifted))


class _Following(Interception):
    def __init__(self, module: Any) -> None:
        flag = Novel() if module.is_initializing() else hash(module._plan)
        super().__init__(type(module), module.path, flag)
        self.flag(module)
        self._tiles = dict(module._plan.tiles)
        self._turns: collections.Counter[str] = collections.Counter()

    def on_layer(self, path: str, layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if path in self._tiles:
            self._turns[path] += 1
            return on_tiles(layer, self._tiles[path], args, kwargs, self._turns[path])
        if is_analog(layer.get_variable("params", "kernel")):
            raise ValueError(
                f"{path or 'the layer'} is digital in this model, but analog in its variables; use"
                " the model and the variables that convert returned together"
            )
        return super().on_layer(path, layer, args, kwargs)

    def looks_into(self, path: str) -> bool:
        return any(name.rpartition("/")[0] == path for name in self._tiles)


def _entered(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that follows its module's plan."""

    @functools.wraps(method)
    def wrapped(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module.scope is None or is_intercepted(module):
            return method(module, *args, **kwargs)
        lifted = dict(module._plan.lifted)
        with _Following(module).active():
            if lifted and not module.is_initializing():
                return lifts.carrying(module, lifted, lambda inner: method(inner, *args, **kwargs))
            result = method(module, *args, **kwargs)
        if lifted:
            lifts.store_missing(module)
        return result

    return wrapped


def _hand_down(module: Any) -> None:
    """Give submodules their plans, so that a bound model's can be called by themselves."""
    if module.scope is None:
        return
    for child in children(module):
        kind = _converted(original(type(child)), module._plan.within(child.path[-1]))
        object.__setattr__(child, "__class__", kind)
        _hand_down(child)


@functools.cache
def _converted(kind: Any, plan: Plan) -> type:
    def after(name: str) -> Callable[..., None]:
        def method(self: Any) -> None:
            getattr(kind, name)(self)
            _hand_down(self)

        return nn.nowrap(method)

    def with_method(name: str) -> Callable[..., Any]:
        """`method=` may be a function of the original class, or any other."""

        def run(self: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
            method = _entered(getattr(method, "__func__", method)) if callable(method) else method
            return getattr(kind, name)(self, *args, method=method, **kwargs)

        return nn.nowrap(functools.wraps(getattr(kind, name))(run))

    known = {*dir(nn.Module), *(field.name for field in dataclasses.fields(kind))}
    methods = {
        name: nn.nowrap(_entered(method))
        for name in dir(kind)
        if name not in known and (name == "__call__" or not name.startswith("__"))
        if inspect.isfunction(method := inspect.getattr_static(kind, name))
    }
    methods |= {name: after(name) for name in ("__post_init__", "setup")}
    methods |= {name: with_method(name) for name in ("apply", "init_with_output")}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), {**methods, **names, "_plan": plan, "_kind": kind})


def original(kind: Any) -> Any:
    """Return the class that a converted one was made from."""
    return vars(kind)["_kind"] if "_plan" in vars(kind) else kind


def following(model: nn.Module, plan: Plan) -> Any:
    """Return a copy of the model that follows a plan."""
    kind, copy = original(type(model)), model.clone()
    is_plain = not (plan.tiles or plan.has_analog_classes)
    object.__setattr__(copy, "__class__", kind if is_plain else _converted(kind, plan))
    return copy
