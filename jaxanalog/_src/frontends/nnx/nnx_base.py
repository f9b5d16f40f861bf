"""What the analog NNX layers add to their Flax twins."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from flax import errors, nnx
from jax import Array

from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.frontends.nnx.class_swaps import become, mixed, unmixed
from jaxanalog._src.frontends.nnx.streams import draws, needs_stream, own_stream, source
from jaxanalog._src.frontends.nnx.variables import (
    IS_REWRITTEN,
    MOUNTING,
    AnalogParam,
    TileVariable,
    WeightScale,
)
from jaxanalog._src.read import calls
from jaxanalog._src.read.crossbar import programmed_layer
from jaxanalog._src.read.crossbar.layer_state import ATTACHMENTS, TILE_ARRAYS, Crossbar, Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig, check_tile, is_perturbed
from jaxanalog._src.read.layers.dense import Weights
from jaxanalog._src.read.layers.geometry import Geometry

_ENTERED: contextvars.ContextVar[tuple] = contextvars.ContextVar("entered", default=(None, None))
_REMEDY = (
    "change a layer's tile with ja.inference.configure, and in nnx.scan or nnx.vmap map over each"
    " ja.nnx.TileVariable as over the parameters"
)
ATTRIBUTES = (
    "tile",
    "noise_rngs",
    "_geometry",
    "_programmed",
    "_held_key",
    "_label",
    *TILE_ARRAYS,
    *ATTACHMENTS,
)
"""What an analog layer can have beside its twin's attributes, and `deterministic`."""


class OnTiles(nnx.Module):
    """The base of the analog layers."""

    _KERNEL: ClassVar[str] = "kernel"
    _HOOKS: ClassVar[dict[str, Any]] = {}
    """The twin's arguments that replace its product, with their defaults."""

    dtype: Any
    promote_dtype: Any

    @staticmethod
    def _measure(layer: Any) -> Geometry:
        """Return the geometry of such a layer, or of its twin."""
        raise NotImplementedError

    @classmethod
    def _around(cls, subclass: type) -> dict[str, Any]:
        """Return the methods of a converted subclass, which watch whether it swaps its kernel."""

        @functools.wraps(subclass.__call__)
        def call(self: OnTiles, /, *args: Any, **kwargs: Any) -> Any:
            token = _ENTERED.set((self, self._params()[0].get_raw_value()))
            try:
                return subclass.__call__(self, *args, **kwargs)
            finally:
                _ENTERED.reset(token)

        return {"__call__": call} if subclass.__call__ is not cls.__bases__[-1].__call__ else {}

    def _refuse_hooks(self, arguments: dict[str, Any]) -> None:
        for hook, default in self._HOOKS.items():
            if arguments.get(hook) not in (None, default):
                raise TypeError(
                    f"{hook} is given, but the tiles make this layer's product; leave it out"
                )

    def _put_on_tiles(self, tile: TileConfig, rngs: nnx.Rngs) -> None:
        self._adopt(tile, deterministic=False)
        placement = self._placement()
        stream = own_stream(rngs) if draws(tile) else None
        for name in placement.array_specs:
            self._set(name, placement.initial(name, stream))  # type: ignore[arg-type]
        self.noise_rngs = nnx.data(stream if needs_stream(tile) else None)

    def _adopt(self, tile: TileConfig, deterministic: bool | None) -> None:
        self.tile, self.deterministic = check_tile("tile", tile), deterministic
        self._geometry = nnx.static(self._measure(self))
        self._programmed: Placement | None = None
        self._mark(self._placement())

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`.

        Args:
            deterministic: True for evaluation, in which weight noise is off. Read noise stays on.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _params(self) -> tuple[Any, Any]:
        """Return the variables of the kernel and of the bias."""
        return getattr(self, self._KERNEL), getattr(self, "bias", None)

    def _placement(self) -> Placement:
        placement = self._geometry.on(self.tile)
        if placement.has_bias and self._params()[1] is None:
            return self._geometry._replace(bias_shape=None).on(self.tile)
        return placement

    def _mark(self, placement: Placement) -> None:
        for param in self._params()[: 1 + placement.has_bias]:
            # The variable stays the same object, so that those who share it go on doing so.
            become(param, mixed(type(param), AnalogParam, nnx.Param))
            param.set_metadata(placement=placement)
            if IS_REWRITTEN in param.get_metadata():
                param.del_metadata(IS_REWRITTEN)

    def _unmark(self) -> None:
        for param in self._params():
            if isinstance(param, AnalogParam):
                become(param, unmixed(type(param), AnalogParam, nnx.Param))
                for name in param.get_metadata().keys() & {MOUNTING, IS_REWRITTEN}:
                    param.del_metadata(name)

    def _set(self, name: str, value: Any) -> None:
        """Create, change or remove one of the variables of `TILE_ARRAYS` and `ATTACHMENTS`."""
        kind: type = nnx.Param if self._placement().is_parameter(name) else TileVariable
        kind = WeightScale if name == "weight_scale" else kind
        if value is not None and type(getattr(self, name, None)) is kind:
            getattr(self, name).set_value(value)
        elif value is not None:
            setattr(self, name, kind(value))
        elif hasattr(self, name):
            delattr(self, name)

    def _crossbar(self) -> Crossbar:
        placement, held = self._placement(), vars(self)
        own = {
            name: held[name].get_value()
            for name in (*placement.array_specs, *ATTACHMENTS)
            if name in held
        }
        own |= {"label": held["_label"]} if "_label" in held else {}
        if (was := self._programmed) is not None:
            if was.programmed_settings != placement.programmed_settings:
                raise ValueError(
                    "tile has changed since the layer was programmed; program it after"
                )
            placement = dataclasses.replace(placement, memory=was.memory)
        kernel, bias = self._params()
        crossbar = Crossbar(kernel[...], bias[...] if placement.has_bias else None, placement)
        crossbar = crossbar.with_variables(own)
        crossbar.check(_REMEDY)
        return crossbar

    def _hold(self, crossbar: Crossbar) -> None:
        """Undo `_crossbar`."""
        placement = crossbar.placement
        self.tile, self._programmed = placement.tile, placement if placement.memory else None
        self._mark(placement.unprogrammed)
        for param, value in zip(self._params(), (crossbar.kernel, crossbar.bias), strict=True):
            if value is not None:
                param.set_value(value)
        self._mark(dataclasses.replace(placement.unprogrammed, is_on_chip=bool(placement.memory)))
        variables = crossbar.variables
        for name in (*TILE_ARRAYS, *ATTACHMENTS):
            self._set(name, variables.get(name))

    def _store(self, arrays: Tree) -> None:
        try:
            for name, value in arrays.items():
                self._set(name, value)
        except errors.TraceContextError as error:
            if self.deterministic is not None:
                raise ValueError(
                    "input_range.warm_up changes the layer, which a transformation has closed over;"
                    " pass the model as an argument, or call eval() on it"
                ) from error

    @contextlib.contextmanager
    def _holding_weight_noise(self, inputs: Array) -> Iterator[None]:
        """Within this, every call reads the same draw of weight noise: that of these inputs."""
        is_drawn = is_perturbed(self.tile, not self.deterministic) and not self._programmed
        if not is_drawn or self.noise_rngs is None or "_held_key" in vars(self):
            yield
            return
        self._held_key = TileVariable(calls.for_sequence(self.noise_rngs.keys(), inputs))
        try:
            yield
        finally:
            del self._held_key

    def _next_key(self, rngs: nnx.Rngs | None) -> Array:
        if rngs is not None or self.noise_rngs is None:
            return source(rngs)()
        if self.noise_rngs.key.ndim:
            raise ValueError(
                f"the layer's stream of noise has shape {self.noise_rngs.key.shape}; map over it as"
                " over the parameters, in the in_axes of nnx.scan or nnx.vmap"
            )
        return self.noise_rngs()

    def _check_chip(self, name: str, crossbar: Crossbar) -> None:
        """Refuse a programmed layer that is known to have other weights than its devices."""
        caller, kernel = _ENTERED.get()
        if caller is self and kernel is not self._params()[0].get_raw_value():
            raise ValueError(
                f"{name} changes its kernel in each call, but its devices are written once; put the"
                " result into a plain layer before you program it"
            )
        if any(IS_REWRITTEN in p.get_metadata() for p in self._params() if p is not None):
            programmed_layer.check_current(name, crossbar, is_suspect=True)

    def _weights(self, rngs: nnx.Rngs | None) -> Weights:
        crossbar, name, held = self._crossbar(), type(self).__name__, vars(self).get("_held_key")
        if crossbar.programming is not None:
            self._check_chip(name, crossbar)
        own_key = functools.cache(lambda: self._next_key(rngs))
        caller = calls.Caller(
            name,
            lambda stream: held[...] if stream == calls.WEIGHTS and held is not None else own_key(),
            None if self.deterministic is None else not self.deterministic,
            "call eval() on it",
            None if self.deterministic else self._store,
            holds_weight_noise=held is not None,
        )
        bias = self._params()[1]
        return Weights(
            crossbar,
            None if bias is None else bias[...],
            self.dtype,
            self.promote_dtype,
            getattr(self, "precision", None),
            caller,
            getattr(self, "mask", None) if self._geometry.window else None,
            getattr(self, "preferred_element_type", None),
        )
