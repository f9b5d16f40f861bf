"""Putting a layer's weights on tiles, and taking them off."""

from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.model.array_placement import like
from jaxanalog._src.model.programming import named
from jaxanalog._src.model.reconfiguration import completed, ranges_for
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.read.layers.geometry import Geometry


def _check_stack(path: str, geometry: Geometry, kernel: Array) -> None:
    depth = kernel.ndim - len(geometry.shape)
    if depth < 0 or kernel.shape[depth:] != geometry.shape:
        raise ValueError(
            f"{named(path)} has a kernel of shape {kernel.shape}, for a layer of {geometry.shape};"
            " stack layers along the first axes, or exclude it with a rule"
        )


def placed(
    path: str,
    geometry: Geometry,
    tile: TileConfig,
    weights: tuple[Array, Array | None],
    key: Array | None,
    old: Crossbar | None = None,
) -> Crossbar:
    """Return the crossbar of a kernel and a bias. It has the input ranges of `old`."""
    kernel, bias = weights
    _check_stack(path, geometry, kernel)
    try:
        placement = geometry.on(tile)
    except ValueError as error:
        raise ValueError(f"{named(path)}: {error}") from None
    if kernel.dtype.kind in "biuc" or not kernel.size:
        raise ValueError(
            f"{named(path)} has a {kernel.dtype} kernel of shape {kernel.shape}, but tiles hold"
            " real floats, one or more; exclude it with a rule"
        )
    new = Crossbar(kernel, bias if placement.has_bias else None, placement)
    return completed(path, new if old is None else new.with_variables(ranges_for(new, old)), key)


def restarted(path: str, crossbar: Crossbar, *more: str) -> Crossbar:
    """Return a crossbar for new weights: unprogrammed, with its scales and `more` as at first."""
    void = dict.fromkeys(("weight_scale", "out_scale", *more))
    return completed(path, crossbar.unprogrammed.with_variables(void), None)


def has_learned_scales(crossbar: Crossbar) -> bool:
    """Return whether any output scale may differ from 1."""
    scales = crossbar.out_scale
    return scales is not None and (checks.is_traced(scales) or bool((scales != 1).any()))


def digital(crossbar: Crossbar) -> tuple[Array, Array | None]:
    """Return the kernel and the analog bias with which a digital layer has the same function."""
    if not has_learned_scales(crossbar):
        return crossbar.kernel, crossbar.bias
    kernel, bias = crossbar.over_stack(Crossbar.folded)
    return like(crossbar.kernel, kernel), None if bias is None else like(crossbar.bias, bias)
