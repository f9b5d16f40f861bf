"""Getting a model ready for a chip, and measurements into and out of one.

A `model` is an NNX module, Linen's variables, or a `ja.tile.TileState`. Each function returns a new
one of the same kind. `program` and `drift` are in `ja.nnx`, `ja.linen` and `ja.tile`.
"""

from jaxanalog._src.frontends.inference import (
    calibrate,
    conductances,
    configure,
    override,
    redraw,
    with_conductances,
)

__all__ = ["calibrate", "conductances", "configure", "override", "redraw", "with_conductances"]
