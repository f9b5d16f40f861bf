"""What the analog NNX layers add to their Flax twins."""

import dataclasses
from typing import Any

import jax
from flax import errors, nnx
from jax import Array

from jaxanalog._crossbar.config import TileConfig, check_tile, is_perturbed, needs_key
from jaxanalog._crossbar.state import OWN, TRANSIENT, Crossbar, Mounting
from jaxanalog._layers.dense import Weights

STREAM = "noise"
_MOUNTING = "mounting"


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


def needs_stream(tile: TileConfig) -> bool:
    """Return whether a layer on these tiles can draw noise."""
    return needs_key(tile) or is_perturbed(tile, training=True)


class OnTiles(nnx.Module):
    """The base of the analog layers."""

    kernel: Any
    bias: Any
    dtype: Any
    promote_dtype: Any
    precision: Any
    preferred_element_type: Any

    def _put_on_tiles(self, tile: TileConfig, rngs: nnx.Rngs) -> None:
        self.tile, self.deterministic = check_tile("tile", tile), False
        self._rank = self.kernel.ndim
        self._programmed: Mounting | None = None
        mounting = self._mounting()
        self._mark(mounting)
        stream = _own_stream(rngs) if needs_stream(tile) or "periphery" in mounting.starts else None
        for name in mounting.starts:
            self._set(name, mounting.initial(name, stream))  # type: ignore[arg-type]
        self.rngs = nnx.data(stream if needs_stream(tile) else None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`.

        Args:
            deterministic: True for evaluation, in which weight noise is off. Read noise stays on.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _mounting(self) -> Mounting:
        tile, groups = check_tile("tile", self.tile), getattr(self, "feature_group_count", 1)
        has_bias = tile.analog_bias and self.bias is not None
        return Mounting(tile, self.kernel.shape[-self._rank :], groups, has_bias)

    def _mark(self, mounting: Mounting) -> None:
        for name in ("kernel", "bias")[: 1 + mounting.has_bias]:
            param = getattr(self, name)
            if isinstance(param, AnalogParam):
                param.set_metadata(mounting=mounting)
            else:
                metadata = param.get_metadata() | {_MOUNTING: mounting}
                setattr(self, name, AnalogParam.from_metadata(param.get_value(), metadata))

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
        if (was := self._programmed) is not None:
            if (was.layout, was.tile.weight_scaling) != (
                mounting.layout,
                mounting.tile.weight_scaling,
            ):
                raise ValueError(
                    "tile has changed since the layer was programmed; program it after"
                )
            mounting = dataclasses.replace(mounting, memory=was.memory)
        bias = self.bias[...] if mounting.has_bias else None
        crossbar = Crossbar(self.kernel[...], bias, own, mounting)
        crossbar.check("change a layer's tile with ja.inference.configure")
        return crossbar

    def _hold(self, crossbar: Crossbar) -> None:
        """Undo `_crossbar`."""
        mounting = crossbar.mounting
        self.tile, self._programmed = mounting.tile, mounting if mounting.memory else None
        self.kernel.set_value(crossbar.kernel)
        if mounting.has_bias:
            self.bias.set_value(crossbar.bias)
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

    def _operands(self, rngs: nnx.Rngs | None) -> tuple[Array | None, Weights]:
        crossbar, training = self._crossbar(), not self.deterministic
        tile, is_programmed = crossbar.acting, "chip" in crossbar.own
        if is_programmed and training:
            raise ValueError(
                "a programmed layer is in training mode, but its devices are written once; call"
                " eval() on it, and train the model that was passed to program"
            )
        key, is_noisy = None, is_perturbed(tile, training) and not is_programmed
        if needs_key(tile) or is_noisy:
            key = _stream(rngs)() if rngs is not None or self.rngs is None else self.rngs()
        is_warming = training and "range_count" in crossbar.own and not tile.bypass
        weights = Weights(
            crossbar,
            None if self.bias is None else self.bias[...],
            self.dtype,
            self.promote_dtype,
            self.precision,
            key if is_noisy else None,
            self._warm_up if is_warming else None,
            getattr(self, "mask", None),
            self.preferred_element_type,
        )
        return key, weights


def _stream(rngs: nnx.Rngs | None) -> nnx.RngStream:
    for name in (STREAM, "default"):
        if isinstance(rngs, nnx.Rngs) and name in rngs:
            return rngs[name]
    raise ValueError(
        f"a noisy tile needs the RNG stream {STREAM!r} or a default one;"
        f" pass rngs=nnx.Rngs(0) or nnx.Rngs(params=0, {STREAM}=1)"
    )


def _own_stream(rngs: nnx.Rngs) -> nnx.RngStream:
    stream = _stream(rngs)
    if stream is not rngs.params:
        return nnx.RngStream(stream(), tag=STREAM)
    # Drawing a key would give later layers other initial weights than in the digital twin.
    # The count is new for each layer, since its kernel has just drawn from the stream.
    aside = jax.random.fold_in(stream.key[...], 2**32 - 1)
    return nnx.RngStream(jax.random.fold_in(aside, stream.count[...]), tag=STREAM)
