"""Programming one layer's devices, and letting them drift.

A programmed crossbar's "chip" holds, as matrices like the kernel's with its bias and any slices:

    programmed, conductances   each device after programming, and now
    weights                    what the second stands for, through linear wires
    gain                       the drift compensation, `[input tiles, n_out]`
    seed, readout              the seeds of the devices, and of the last compensation's reads
    has_drifted                0 as programmed; then 2 plus its seconds, or 1 if those are unknown
    is_measured                whether the programming's result was imported
    checksum, witness          of the weights that were programmed: a sum, and a 0 of their type
    memory                     a checksum of what gives conductances their meaning
"""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.crossbar import compensation, weight_encoding, wires
from jaxanalog._src.read.crossbar.layer_state import Crossbar

_AGED = 2
"""What "has_drifted" holds beside the seconds."""


@jax.custom_jvp
def _frozen(a: Array) -> Array:
    return a


def _refuse_tangent(primals: tuple, tangents: tuple) -> tuple:
    if not isinstance(tangents[0], SymbolicZero):
        raise ValueError(
            "a programmed kernel is being differentiated, but its devices are written once; train"
            " the model that was passed to program, which is unchanged, and program it again"
        )
    return primals[0], tangents[0]


_frozen.defjvp(_refuse_tangent, symbolic_zeros=True)


def frozen(crossbar: Crossbar) -> Crossbar:
    """Return a programmed crossbar, whose weights refuse to be differentiated."""
    kernel, bias = jax.tree.map(_frozen, (crossbar.kernel, crossbar.bias))
    return Crossbar(kernel, bias, crossbar.own, crossbar.placement)


def _checksum(crossbar: Crossbar) -> Array:
    """Return a number that is the same on every back end, and changes with any weight or scale."""
    total = jnp.zeros(1, jnp.uint32)
    for a in jax.tree.leaves((crossbar.kernel, crossbar.bias, crossbar.own.get("weight_scale"))):
        bits = lax.bitcast_convert_type(lax.stop_gradient(a).astype(jnp.float32), jnp.uint32)
        mixed = (bits ^ (bits >> 15)) * (2 * prng.counters(a.shape) + 1)
        total = 31 * total + (mixed ^ (mixed >> 13)).sum(dtype=jnp.uint32)
    return prng.to_floats(total)


def fingerprint(memory: Any) -> Array:
    """Return a checksum of a memory's kind, range and mapping."""
    mapping = [value for value in vars(memory.mapping).values() if not callable(value)]
    facts = type(memory).__name__, memory.g_min, memory.g_max, memory.fill_range, mapping
    return prng.to_floats(jnp.array([zlib.crc32(repr(facts).encode())], jnp.uint32))


def is_current(crossbar: Crossbar) -> Array:
    """Return whether the weights are still those that were programmed."""
    return (_checksum(crossbar) == crossbar.own["chip"]["checksum"]).all()


@jax.jit
def _is_stale(crossbar: Crossbar) -> Array:
    return ~crossbar.over_stack(is_current).all()


def check_current(name: str, crossbar: Crossbar, is_suspect: bool = False) -> None:
    """Refuse a programmed crossbar whose weights have changed since.

    Traced weights cannot be compared. They are refused if `is_suspect`, and else read as NaN.
    """
    if "chip" not in crossbar.own:
        return
    is_stale = _is_stale(crossbar.holding(observer=None))
    if is_suspect if checks.is_traced(is_stale) else is_stale:
        raise ValueError(
            f"{name} has new weights since it was programmed, which its devices do not hold;"
            " program it again, or set them with ja.models.set_weights"
        )


def held(crossbar: Crossbar) -> tuple[Array, Array | None]:
    """Return the device weights that a read meets, by tile, and each column's digital factor.

    The factor of slices leaves out the weight scale, which applies to their sum.
    """
    w, scale = crossbar.wide_weights, None if crossbar.placement.tile.slicing else crossbar.scale
    if "chip" not in crossbar.own:
        return w, scale
    chip = crossbar.own["chip"]
    gain = jnp.where(is_current(crossbar), chip["gain"], jnp.nan)
    stored = crossbar.placement.wide_layout.to_tiles(chip["weights"]).astype(w.dtype)
    return stored, gain if scale is None else gain * scale


def devices_of(crossbar: Crossbar) -> int:
    """Return the devices of a weight, or of a digit. Before programming they are a pair."""
    if "chip" in crossbar.own:
        return crossbar.own["chip"]["conductances"].shape[-3]
    sliced = crossbar.placement.tile.slicing
    return 1 if sliced and sliced.offset_column else 2


def span_of(crossbar: Crossbar) -> tuple[weight_encoding.Span, Array]:
    """Return what the mapping covers, and the target conductances."""
    placement, w = crossbar.placement, lax.stop_gradient(crossbar.wide_weights)
    span = weight_encoding.Span.of(crossbar.memory, w, placement.wide_layout, crossbar.is_scaled)
    return span, span.targets(crossbar.memory, w)


def _weights(crossbar: Crossbar, span: weight_encoding.Span, g: Array) -> Array:
    if wires.is_linear(own := crossbar.tile.wires):
        g = wires.effective(own, g, crossbar.placement.wide_layout)
    return span.weights(crossbar.memory, g)


def _now(crossbar: Crossbar, g: Array, weights: Array) -> Tree:
    from_tiles = crossbar.placement.wide_layout.from_tiles
    return {"conductances": jax.vmap(from_tiles)(g), "weights": from_tiles(weights)}


def _fresh(crossbar: Crossbar, span: weight_encoding.Span, g: Array) -> Tree:
    now, layout = _now(crossbar, g, _weights(crossbar, span, g)), crossbar.placement.wide_layout
    gain = jnp.ones((len(layout.inputs.sizes), layout.n_out), g.dtype)
    return now | {"programmed": jnp.copy(now["conductances"]), "gain": gain}


def _later(crossbar: Crossbar, span: weight_encoding.Span, g: Array, readout: Array) -> Tree:
    chip, memory = crossbar.own["chip"], crossbar.memory
    first = jax.vmap(crossbar.placement.wide_layout.to_tiles)(chip["programmed"])
    weights = functools.partial(_weights, crossbar, span)
    if memory.compensation in (None, "exact_reference"):
        start, now = span.weights(memory, span_of(crossbar)[1]), weights(g)
    elif wires.is_linear(crossbar.placement.tile.wires):  # The solver is compiled once.
        start, now = lax.map(weights, jnp.stack([first, g]))
    else:
        start, now = weights(first), weights(g)
    seeds = prng.fork(prng.from_floats(chip["seed"]), "baseline"), readout
    gain = compensation.gain(seeds, crossbar, start, now)
    return _now(crossbar, g, now) | {"gain": gain, "readout": prng.to_floats(readout)}


def _program(seed: Array, crossbar: Crossbar) -> Tree:
    span, targets = span_of(crossbar)
    return _fresh(crossbar, span, weight_encoding.programmed(seed, crossbar.memory, targets)) | {
        "seed": prng.to_floats(seed),
        "readout": jnp.zeros(4, jnp.float32),
        "has_drifted": jnp.float32(0),
        "is_measured": jnp.float32(0),
        "checksum": _checksum(crossbar),
        "witness": jnp.zeros((), crossbar.kernel.dtype),
        "memory": fingerprint(crossbar.placement.memory),
    }


@jax.jit
@cost_events.simulation
def program(seed: Array, crossbar: Crossbar) -> Tree:
    """Return the chip of a crossbar that is mounted on a memory."""
    return crossbar.each(_program, seed)


def _drift(seed: Array, crossbar: Crossbar, seconds: Array) -> Tree:
    chip, (span, targets) = crossbar.own["chip"], span_of(crossbar)
    start = jax.vmap(crossbar.placement.wide_layout.to_tiles)(chip["programmed"])
    own = prng.from_floats(chip["seed"])
    g = weight_encoding.drifted(seed, own, crossbar.memory, targets, start, seconds)
    later = _later(crossbar, span, g, prng.fork(seed, "readout"))
    return chip | later | {"has_drifted": jnp.float32(_AGED + seconds)}


@jax.jit
@cost_events.simulation
def drift(seed: Array, crossbar: Crossbar, seconds: Array) -> Tree:
    """Return the chip at a time after its programming."""
    return crossbar.each(_drift, seed, jnp.broadcast_to(seconds, crossbar.stack))


def is_simulated(chip: Tree) -> Array:
    """Return whether a chip's devices follow from its seed and its age."""
    return (chip["has_drifted"] != 1) & (chip["is_measured"] == 0)


@jax.jit
@cost_events.simulation
def rewritten(crossbar: Crossbar) -> Tree:
    """Return the chip that the same devices make of the crossbar's weights, at the same age."""

    def one(crossbar: Crossbar) -> Tree:
        old = crossbar.own["chip"]
        fresh = _program(prng.from_floats(old["seed"]), crossbar)
        seconds = jnp.maximum(old["has_drifted"] - _AGED, 0)
        later = _drift(prng.from_floats(old["readout"]), crossbar.holding(chip=fresh), seconds)
        new = {k: jnp.where(old["has_drifted"] == 0, fresh[k], later[k]) for k in fresh}
        return new | {"gain": jnp.where(is_simulated(old), new["gain"], jnp.nan)}

    return crossbar.over_stack(one)


@jax.jit
@cost_events.simulation
def measured(crossbar: Crossbar, conductances: Array) -> Tree:
    """Return the chip with other conductances: those of its programming, unless it has drifted."""

    def one(crossbar: Crossbar, g: Array) -> Tree:
        chip, (span, _) = crossbar.own["chip"], span_of(crossbar)
        g = jax.vmap(crossbar.placement.wide_layout.to_tiles)(g)
        later = chip | _later(crossbar, span, g, prng.from_floats(chip["readout"]))
        later["has_drifted"] = jnp.float32(1)
        fresh = chip | _fresh(crossbar, span, g) | {"is_measured": jnp.float32(1)}
        return {k: jnp.where(chip["has_drifted"] > 0, later[k], fresh[k]) for k in chip}

    return crossbar.over_stack(one, conductances)
