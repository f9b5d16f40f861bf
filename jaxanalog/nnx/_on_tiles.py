"""What the analog NNX layers add to their Flax twins."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from flax import errors, nnx
from jax import Array

from jaxanalog._crossbar.config import TileConfig, check_tile, is_perturbed, needs_key
from jaxanalog._crossbar.state import OWN, TRANSIENT, Crossbar, Mounting
from jaxanalog._layers.dense import Weights
from jaxanalog._layers.geometry import Geometry
from jaxanalog.nnx._classes import become, mixed, unmixed
from jaxanalog.nnx._streams import draws, needs_stream, own_stream, source

_MOUNTING = "mounting"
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
    *OWN,
    *TRANSIENT,
)
"""What an analog layer can have beside its twin's attributes, and `deterministic`."""


class AnalogParam(nnx.Param):
    """A `nnx.Param` that lives on tiles. It holds a plain array."""

    is_analog = True

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        """Load another variable, and go on knowing these tiles."""
        mounting = self.get_metadata().get(_MOUNTING)
        super().update_from_state(variable_state)
        if mounting is not None and self.get_metadata().get(_MOUNTING) != mounting:
            self.set_metadata(mounting=mounting)


class TileVariable(nnx.Variable):
    """What a layer keeps about its tiles and does not learn, such as its programmed devices."""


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
        mounting = self._mounting()
        stream = own_stream(rngs) if draws(tile) else None
        for name in mounting.starts:
            self._set(name, mounting.initial(name, stream))  # type: ignore[arg-type]
        self.noise_rngs = nnx.data(stream if needs_stream(tile) else None)

    def _adopt(self, tile: TileConfig, deterministic: bool) -> None:
        self.tile, self.deterministic = check_tile("tile", tile), deterministic
        self._geometry = nnx.static(self._measure(self))
        self._programmed: Mounting | None = None
        self._mark(self._mounting())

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

    def _mounting(self) -> Mounting:
        mounting = self._geometry.on(self.tile)
        if mounting.has_bias and self._params()[1] is None:
            return self._geometry._replace(bias_shape=None).on(self.tile)
        return mounting

    def _mark(self, mounting: Mounting) -> None:
        for param in self._params()[: 1 + mounting.has_bias]:
            # The variable stays the same object, so that those who share it go on doing so.
            become(param, mixed(type(param), AnalogParam, nnx.Param))
            param.set_metadata(mounting=mounting)

    def _unmark(self) -> None:
        for param in self._params():
            if isinstance(param, AnalogParam):
                become(param, unmixed(type(param), AnalogParam, nnx.Param))
                if _MOUNTING in param.get_metadata():
                    param.del_metadata(_MOUNTING)

    def _set(self, name: str, value: Any) -> None:
        """Create, change or remove one of the variables of `OWN` and `TRANSIENT`."""
        kind = nnx.Param if self._mounting().is_parameter(name) else TileVariable
        if value is not None and type(getattr(self, name, None)) is kind:
            getattr(self, name).set_value(value)
        elif value is not None:
            setattr(self, name, kind(value))
        elif hasattr(self, name):
            delattr(self, name)

    def _crossbar(self) -> Crossbar:
        mounting, held = self._mounting(), vars(self)
        own = {
            name: held[name].get_value() for name in (*mounting.starts, *TRANSIENT) if name in held
        }
        own |= {"label": held["_label"]} if "_label" in held else {}
        if (was := self._programmed) is not None:
            if was.binding != mounting.binding:
                raise ValueError(
                    "tile has changed since the layer was programmed; program it after"
                )
            mounting = dataclasses.replace(mounting, memory=was.memory)
        kernel, bias = self._params()
        crossbar = Crossbar(kernel[...], bias[...] if mounting.has_bias else None, own, mounting)
        crossbar.check(_REMEDY)
        return crossbar

    def _hold(self, crossbar: Crossbar) -> None:
        """Undo `_crossbar`."""
        mounting = crossbar.mounting
        self.tile, self._programmed = mounting.tile, mounting if mounting.memory else None
        for param, value in zip(self._params(), (crossbar.kernel, crossbar.bias), strict=True):
            if value is not None:
                param.set_value(value)
        self._mark(mounting.unprogrammed)
        for name in (*OWN, *TRANSIENT):
            self._set(name, crossbar.own.get(name))

    def _warm_up(self, crossbar: Crossbar, rows: Array) -> Crossbar:
        warmed = crossbar.warmed(rows)
        try:
            for name, value in warmed.items():
                self._set(name, value)
        except errors.TraceContextError as error:
            raise ValueError(
                "input_range.warm_up changes the layer, which a transformation has closed over;"
                " pass the model as an argument, or set warm_up=None and calibrate"
            ) from error
        return crossbar.holding(**warmed)

    @contextlib.contextmanager
    def _holding_weight_noise(self) -> Iterator[None]:
        """Within this, every call reads the same draw of weight noise."""
        is_drawn = is_perturbed(self.tile, not self.deterministic) and not self._programmed
        if not is_drawn or self.noise_rngs is None or "_held_key" in vars(self):
            yield
            return
        self._held_key = TileVariable(self.noise_rngs.keys())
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

    def _operands(self, rngs: nnx.Rngs | None) -> tuple[Array | None, Weights]:
        crossbar, training = self._crossbar(), not self.deterministic
        tile, is_programmed = crossbar.acting, "chip" in crossbar.own
        if is_programmed and training:
            raise ValueError(
                "a programmed layer is in training mode, but its devices are written once; call"
                " eval() on it, and train the model that was passed to program"
            )
        caller, kernel = _ENTERED.get()
        if is_programmed and caller is self and kernel is not self._params()[0].get_raw_value():
            raise ValueError(
                f"{type(self).__name__} changes its kernel in each call, but its devices are"
                " written once; put the result into a plain layer before you program it"
            )
        key, is_noisy = None, is_perturbed(tile, training) and not is_programmed
        if needs_key(tile) or is_noisy:
            key = self._next_key(rngs)
        noise_key = self._held_key[...] if "_held_key" in vars(self) else key
        bias = self._params()[1]
        is_warming = training and "range_count" in crossbar.own and not tile.bypass
        weights = Weights(
            crossbar,
            None if bias is None else bias[...],
            self.dtype,
            self.promote_dtype,
            getattr(self, "precision", None),
            noise_key if is_noisy else None,
            self._warm_up if is_warming else None,
            getattr(self, "mask", None) if self._geometry.window else None,
            getattr(self, "preferred_element_type", None),
        )
        return key, weights
