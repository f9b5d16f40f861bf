"""Calibrating and programming a model, and getting measurements into and out of it.

A `model` is an NNX module, Linen's variables, the parameters of `ja.convert`, a
`ja.tile.TileState`, a `ja.AnalogMatrix`, or a list, tuple or dict of modules or of tiles. A
function that changes a model returns a new one of the same kind. Only `override` changes an NNX
module in place.
"""

from jaxanalog._src.frontends.inference import (
    calibrate,
    conductances,
    configure,
    drift,
    override,
    program,
    redraw,
    rescale,
    with_conductances,
)

__all__ = [
    "calibrate",
    "conductances",
    "configure",
    "drift",
    "override",
    "program",
    "redraw",
    "rescale",
    "with_conductances",
]
