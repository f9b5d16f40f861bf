"""Putting a layer's weights on tiles, and taking them off."""

from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.model.array_placement import like
from jaxanalog._src.model.programming import named
from jaxanalog._src.model.reconfiguration import completed, ranges_for
from jaxanalog._src.read.crossbar import LEARNED, Crossbar
from jaxanalog._src.read.geometry import Geometry
from jaxanalog._src.read.tile_config import TileConfig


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
    """Return the crossbar of a layer's kernel and bias on these tiles.

    `key` draws any fixed variations. If the layer was analog before, its `old` crossbar gives the
    input ranges.
    """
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
    """Return a crossbar that is ready for new weights: unprogrammed, and with its initial scales.

    `more` names other variables of the crossbar that start again too.
    """
    removed = dict.fromkeys(("weight_scale", *LEARNED, *more))
    return completed(path, crossbar.unprogrammed.with_variables(removed), None)


def has_learned_scales(crossbar: Crossbar) -> bool:
    """Return whether any output scale, clip or adapter may have left its initial value."""
    arrays = (crossbar.out_scale, 1), (crossbar.weight_clip, 1), (crossbar.adapter_up, 0)
    return any(
        a is not None
        and (checks.is_traced(a) or checks.is_traced(new := (a != start).any()) or new)
        for a, start in arrays
    )


def digital(crossbar: Crossbar) -> tuple[Array, Array | None]:
    """Return the kernel and the analog bias with which a digital layer has the same function."""
    if not has_learned_scales(crossbar):
        return crossbar.kernel, crossbar.bias
    kernel, bias = crossbar.over_stack(Crossbar.folded)
    return like(crossbar.kernel, kernel), None if bias is None or crossbar.bias is None else like(
        crossbar.bias, bias
    )
