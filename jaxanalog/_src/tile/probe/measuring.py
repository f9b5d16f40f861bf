"""Reading weights through the periphery, and writing them in a closed loop."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree, choose
from jaxanalog._src.base.jax import loops
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.read.converters.io_config import IO, is_varied
from jaxanalog._src.read.converters.line_reads import read_lines
from jaxanalog._src.read.crossbar.layer_state import Placement
from jaxanalog._src.read.crossbar.programmed_layer import weights_in_read
from jaxanalog._src.read.crossbar.tile_config import TileConfig, check_tile
from jaxanalog._src.read.crossbar.weight_scales import by_weight
from jaxanalog._src.read.line_selection import INPUTS, Selection
from jaxanalog._src.tile.probe.kernel_access import Chip, beside, kernel_at, shaped, with_kernels
from jaxanalog._src.tile.tile_state import TileState, crossbar_of
from jaxanalog._src.traces.paths import content, parameters
from jaxanalog._src.write.optim.algorithms.rule import Rule, on_tiles
from jaxanalog._src.write.optim.analog_parameters import placement_of
from jaxanalog._src.write.pulses.drives import LineWrite
from jaxanalog._src.write.pulses.pulse_config import Pulses

_LONGEST_BURST = 256
_COUNTED = Pulses(scheme="implicit", max_length=_LONGEST_BURST)


def read_weights(
    key: Array,
    chip: Chip,
    path: str | None = None,
    *,
    tile: TileConfig | None = None,
    repeats: int = 1,
) -> Array:
    """Return a kernel as its forward periphery measures it, with a 1 on one input at a time.

    Args:
        key: The source of the read noise.
        chip: The chip, or a `TileState` without a device.
        path: The kernel.
        tile: The periphery. By default it is the layer's own.
        repeats: The number of reads to average.
    """
    repeats = checks.integer("repeats", repeats, at_least=1)
    if isinstance(chip, TileState) and path is None:
        path, crossbar = "kernel", crossbar_of(chip)
        _check_plain(path, chip.config)
        (w, factor), layout = weights_in_read(crossbar), crossbar.placement.layout
        w, unit = layout.from_tiles(w), 1 if factor is None else by_weight(factor, layout)
    else:
        path, _, _, w, unit, _ = kernel_at(chip, path)
    io, layout, periphery = _periphery(chip, path, tile, w)

    def read(seed: Array, w: Array, periphery: Array | None) -> Array:
        return layout.from_tiles(_measure(seed, layout.to_tiles(w), periphery, io, layout, repeats))

    return beside(w, read, prng.seeds(key), w, periphery) * unit


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _measure(
    seed: Array, w: Array, periphery: Array | None, io: IO, layout: Layout, repeats: int
) -> Array:
    def add(number: Array, total: Array) -> Array:
        lines = Selection.all(layout, INPUTS)
        return total + read_lines(prng.fork(seed, number), w, lines, io, layout, periphery)

    return loops.fori_loop(0, repeats, add, jnp.zeros_like(w)) / repeats


def _periphery(
    chip: Chip, path: str, tile: TileConfig | None, w: Array
) -> tuple[IO, Layout, Array | None]:
    """Return how a kernel is read, and the seed of the fixed variations if it needs one."""
    params = chip if isinstance(chip, TileState) else chip[0]
    stored = parameters(params)
    placement = placement_of(stored[path]) or Placement(tile, w.shape)  # type: ignore[arg-type]
    tile = check_tile("tile", placement.tile if tile is None else tile)
    _check_plain(path, tile)
    io, periphery = IO() if tile.bypass else tile.forward, None
    if is_varied(io):
        prefix = path.removesuffix(path.split("/")[-1])
        found = [stored.get(prefix + name) for name in ("periphery", "_own/periphery")]
        if (seed := content(found)) is None:
            raise ValueError(
                f"the periphery of {path} has fixed variations, which params does not hold; pass"
                " the NNX model itself, or a tile= without them"
            )
        periphery = prng.fork(prng.from_floats(seed), "forward")
    return io, _layout(placement, tile, path), periphery


def _check_plain(path: str, tile: TileConfig) -> None:
    for name in ("slicing", "wires"):
        if getattr(tile, name):
            raise ValueError(
                f"the tile of {path} has {name}, which this measurement would leave out; call the"
                " layer on an identity matrix, or use a tile without"
            )


def _layout(placement: Placement, tile: TileConfig, path: str) -> Layout:
    placement = dataclasses.replace(placement, tile=tile)
    is_bias = placement.has_bias and path.split("/")[-1] == "bias"
    return placement.bias_layout if is_bias else placement.kernel_layout


class _Loop(NamedTuple):
    """`burst` is each device's last number of pulses, with their sign."""

    count: Array  # type: ignore[assignment]
    state: Tree
    burst: Array
    is_done: Array


def write_verify(
    key: Array,
    chip: Chip,
    target: ArrayLike,
    path: str | None = None,
    *,
    tolerance: float,
    tile: TileConfig | None = None,
    repeats: int = 1,
    max_rounds: int = 200,
) -> tuple[Chip, Array]:
    """Pulse one kernel's devices until each reads within `tolerance` of its target.

    Each round measures the weights as `read_weights` does, and pulses those that have not yet read
    close enough. A device's bursts start at one pulse, grow while its error keeps its sign, and
    shrink when it overshoots. Read noise can pass a weight that is further off: average enough
    reads.

    Args:
        key: The source of all noise.
        chip: The chip. Of several arrays, the slow one is written.
        target: The weights to write.
        path: The kernel.
        tolerance: In weight units.
        tile: As in `read_weights`.
        repeats: The reads that a round averages.
        max_rounds: The most rounds. Devices that are stuck, or too coarse, never pass.

    Returns:
        The chip, and which weights passed.
    """
    kernel = kernel_at(chip, path)
    io, layout, periphery = _periphery(chip, kernel.path, tile, kernel.w)
    tolerance = checks.number("tolerance", tolerance, above=0)
    repeats = checks.integer("repeats", repeats, at_least=1)
    state, is_done = beside(
        kernel.w,
        lambda *arrays: _write_verify(*arrays, kernel.rule, io, layout, repeats),
        prng.seeds(key),
        *kernel.restored(),
        shaped("target", target, kernel.w) / kernel.unit,
        jnp.full_like(kernel.w, tolerance) / kernel.unit,
        periphery,
        checks.integer("max_rounds", max_rounds, at_least=1, at_most=2**30),
    )
    return with_kernels(chip, kernel.holding(state)), is_done


@functools.partial(jax.jit, static_argnums=(7, 8, 9, 10))
def _write_verify(
    seed: Array,
    fixed: Tree,
    state: Tree,
    target: Array,
    tolerance: Array,
    periphery: Array | None,
    max_rounds: int,
    rule: Rule,
    io: IO,
    layout: Layout,
    repeats: int,
) -> tuple[Tree, Array]:
    name, (cell, gain, _) = rule.slow
    lines, goal = Selection.all(layout, INPUTS), layout.to_tiles(target)

    def one_round(fixed: Tree, loop: _Loop) -> _Loop:
        now, state = prng.fork(seed, loop.count), loop.state
        w = rule.weights(state)
        error = goal - _measure(prng.fork(now, "read"), w, periphery, io, layout, repeats)
        is_done = loop.is_done | (jnp.abs(error) <= layout.to_tiles(tolerance))
        wanted = error / (gain * cell.nominal_step)
        size = jnp.abs(loop.burst) * jnp.where(wanted * loop.burst > 0, 2, 0.25)
        size = jnp.clip(jnp.floor(jnp.minimum(size, jnp.abs(wanted))), 1, _LONGEST_BURST)
        burst = jnp.where(is_done | (loop.count == max_rounds), 0, jnp.sign(wanted) * size)
        drive = LineWrite(now, _COUNTED, INPUTS, burst, cell.nominal_step, lines.order + loop.count)
        array = cell._send(prng.fork(now, "write"), fixed[name], state[name], drive)
        once = jnp.int32(burst.any())
        fresh = cell._finish(prng.fork(now, "end"), fixed[name], array, layout, 0 * once, once)
        array = choose(is_done, array, fresh)  # A refresh would spoil the weights that have passed.
        return _Loop(loop.count + 1, state | {name: array}, burst, is_done)

    def run(fixed: Tree, state: Tree) -> Tree:
        padding = ~layout.to_tiles(jnp.ones(layout.shape, bool))
        end = loops.while_loop(
            lambda loop: (loop.count <= max_rounds) & ~loop.is_done.all(),
            functools.partial(one_round, fixed),
            _Loop(jnp.int32(0), state["state"], jnp.zeros_like(goal), padding),
        )
        return {"state": end.state, "is_done": end.is_done}

    result = on_tiles(
        run, layout, fixed, {"state": state, "is_done": jnp.zeros(layout.shape, bool)}
    )
    return result["state"], result["is_done"]
