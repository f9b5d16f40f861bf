"""Operations on a model of any framework."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.model import calibration, reconfiguration
from jaxanalog._src.model.conductance_maps import exported, imported
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.tile import bare_tile
from jaxanalog._src.tile.analog_matrix import AnalogMatrix

M = TypeVar("M")


def configure(model: M, changes: Mapping[str, Any] | TileConfig, *, key: Array | None = None) -> M:
    """Return the model on other tiles: a whole config, or changes by dotted path.

    Weights and ranges are kept. Naming "input_range" starts those anew, and naming its "initial"
    sets them to that. Calibrated ADC ranges follow a new weight scaling, and refuse other changes
    to what they see. Overrides are dropped, and so are stored weight scales if the scaling or the
    tiles' size changes.
    Linen's variables then go with their module as it is, or as it would be with the new tile.
    `key` is needed if a layer gets noise or fixed variations that it had no source for.
    """
    adapter = adapter_of(model)
    changed = adapter.with_crossbars(
        model, reconfiguration.configure(adapter.crossbars(model), changes, key)
    )
    return adapter.with_streams(changed, key, only_missing=True) if is_nnx(model) else changed


def override(model: M, values: Mapping[str, ArrayLike]) -> M:
    """Give continuous fields, such as "weight_noise.strength", values that may be traced.

    They change without compiling again. Layers that lack the effect are passed over. An NNX module
    is changed in place, and returned. For Linen or a tile, call this inside the loss.
    """
    adapter = adapter_of(model)
    changed = reconfiguration.override(adapter.crossbars(model), values)
    if is_nnx(model):
        return adapter.set_values(model, changed)
    return adapter.with_crossbars(model, changed)


def redraw(model: M, *, key: Array) -> M:
    """Return the model on another copy of its periphery: with other fixed variations.

    NNX layers get new streams of read noise too.
    """
    adapter, key = adapter_of(model), checks.key("key", key)
    changed = adapter.with_crossbars(model, reconfiguration.redraw(adapter.crossbars(model), key))
    return adapter.with_streams(changed, key) if is_nnx(model) else changed


def calibrate(
    model: M,
    batches: Any,
    *,
    inputs: str | None = "auto",
    adc: str | None = "auto",
    quantile: float | None = None,
    sigmas: float | None = None,
    apply: Callable[..., Any] | None = None,
) -> M:
    """Return the model with its input ranges and its ADC ranges set from data.

    Each layer sees the activations of the digital network, less any rows of zeros. An ADC's range
    is that of its inputs before the output noise. A range that sees only zeros is left alone.

    Args:
        model: An NNX module is run as in evaluation.
        batches: An array, or an iterable of arrays or of tuples of arguments.
        inputs: The largest magnitude ("max"), a "quantile" of the magnitudes, or the mean over the
            batches of some standard deviations ("std"). None leaves the input ranges alone. The
            default is "quantile", if there are any.
        adc: The same for the ADC ranges.
        quantile: By default 0.99995. It is found to within about 1 %.
        sigmas: By default 3.
        apply: `f(model, *batch)`, if calling the model is not enough. In Linen, `module.apply`.
    """
    adapter, data = adapter_of(model), calibration.as_batches(batches)
    if apply is None and isinstance(model, Mapping):
        raise ValueError("apply is None, but variables cannot be called; pass apply=module.apply")

    def call(model: Any, *batch: Any) -> None:
        if is_nnx(model):
            adapter.evaluate(model)
            own = model
        elif isinstance(model, AnalogMatrix):
            own = model.with_key(jax.random.key(0)).__matmul__
        else:
            own = functools.partial(bare_tile.forward, None, model)
        calibration.call(own, batch) if apply is None else apply(model, *batch)

    def run(hooked: Crossbars, watch: Callable[..., Any]) -> Iterator[Any]:
        observed = adapter.with_crossbars(model, hooked)
        return (watch(call, observed, *batch) for batch in data)

    methods = {"inputs": inputs, "adc": adc}
    changed = calibration.calibrate(adapter.crossbars(model), run, methods, quantile, sigmas)
    return adapter.with_crossbars(model, changed)


def conductances(model: Any) -> dict[str, np.ndarray]:
    """Return what a programmed model's devices hold now, in microsiemens.

    Each tile has an entry such as "denses/0/tile_1_0", for its layer, its place among the inputs
    and its place among the outputs. That is `[devices, inputs, outputs]`, after the axes of any
    stacked layers. A pair's devices are plus and minus, and an analog bias is the last input.
    Sliced tiles' names end in "/slice_0" and so on, and an offset column is their first output.
    """
    return exported(adapter_of(model).crossbars(model))


def with_conductances(model: M, conductances: Mapping[str, ArrayLike]) -> M:
    """Return a programmed model with the conductances of some tiles replaced by measured ones.

    If it has not drifted, they count as the result of programming, and can drift from there. If it
    has, they count as a later measurement, and the drift compensation is worked out from them.
    """
    adapter = adapter_of(model)
    return adapter.with_crossbars(model, imported(adapter.crossbars(model), conductances))
