"""Reading weights through the periphery, and writing them in a closed loop."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog import _checks, _random
from jaxanalog._arrays import Tree, choose
from jaxanalog._layout import Layout
from jaxanalog._lines import INPUTS, Selection
from jaxanalog._pulses.config import Pulses
from jaxanalog._pulses.drives import LineWrite
from jaxanalog._reads.config import IO
from jaxanalog._reads.lines import read_lines
from jaxanalog.optim._rule import Rule, on_tiles
from jaxanalog.probe._chip import Chip, kernel_at, shaped, with_kernels
from jaxanalog.tile._functions import TileState
from jaxanalog.tile._settings import TileConfig, check_tile, layout_of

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
        tile: The periphery. By default it is the layer's own, which Linen's parameters do not hold.
        repeats: The number of reads to average.
    """
    if isinstance(chip, TileState) and path is None:
        path, w = "kernel", chip.weights
    else:
        path, _, _, w, _ = kernel_at(chip, path)
    io, layout = _periphery(chip, path, tile, w)
    repeats = _checks.integer("repeats", repeats, at_least=1)
    return layout.from_tiles(_measure(_random.seeds(key), layout.to_tiles(w), io, layout, repeats))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _measure(seed: Array, w: Array, io: IO, layout: Layout, repeats: int) -> Array:
    def add(number: Array, total: Array) -> Array:
        lines = Selection.all(layout, INPUTS)
        return total + read_lines(_random.fork(seed, number), w, lines, io, layout)

    return lax.fori_loop(0, repeats, add, jnp.zeros_like(w)) / repeats


def _periphery(chip: Chip, path: str, tile: TileConfig | None, w: Array) -> tuple[IO, Layout]:
    layer: Any = chip if isinstance(chip, TileState) else chip[0]
    for step in path.split("/")[:-1]:
        if isinstance(layer, Mapping):
            layer = next(value for name, value in layer.items() if str(name) == step)
        elif isinstance(layer, Sequence) and step.isdigit():
            layer = layer[int(step)]
        else:
            layer = getattr(layer, step, None)
    if tile is None:
        tile = layer.config if isinstance(layer, TileState) else getattr(layer, "tile", None)
    tile = check_tile("tile", tile)
    return tile.forward, layout_of(tile, w.shape, getattr(layer, "feature_group_count", 1))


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
    state, is_done = _write_verify(
        _random.seeds(key),
        *kernel.restored(),
        shaped("target", target, kernel.w),
        _checks.number("tolerance", tolerance, above=0),
        _checks.integer("max_rounds", max_rounds, at_least=1, at_most=2**30),
        kernel.rule,
        *_periphery(chip, kernel.path, tile, kernel.w),
        _checks.integer("repeats", repeats, at_least=1),
    )
    return with_kernels(chip, kernel.holding(state)), is_done


@functools.partial(jax.jit, static_argnums=(6, 7, 8, 9))
def _write_verify(
    seed: Array,
    fixed: Tree,
    state: Tree,
    target: Array,
    tolerance: float,
    max_rounds: int,
    rule: Rule,
    io: IO,
    layout: Layout,
    repeats: int,
) -> tuple[Tree, Array]:
    name, (cell, gain, _) = rule.slow
    lines, goal = Selection.all(layout, INPUTS), layout.to_tiles(target)

    def one_round(fixed: Tree, loop: _Loop) -> _Loop:
        now, state = _random.fork(seed, loop.count), loop.state
        error = goal - _measure(_random.fork(now, "read"), rule.weights(state), io, layout, repeats)
        is_done = loop.is_done | (jnp.abs(error) <= tolerance)
        wanted = error / (gain * cell.nominal_step)
        size = jnp.abs(loop.burst) * jnp.where(wanted * loop.burst > 0, 2, 0.25)
        size = jnp.clip(jnp.floor(jnp.minimum(size, jnp.abs(wanted))), 1, _LONGEST_BURST)
        burst = jnp.where(is_done | (loop.count == max_rounds), 0, jnp.sign(wanted) * size)
        drive = LineWrite(now, _COUNTED, INPUTS, burst, cell.nominal_step, lines.order + loop.count)
        array = cell._send(_random.fork(now, "write"), fixed[name], state[name], drive)
        once = jnp.int32(burst.any())
        fresh = cell._finish(_random.fork(now, "end"), fixed[name], array, layout, 0 * once, once)
        array = choose(is_done, array, fresh)  # A refresh would spoil the weights that have passed.
        return _Loop(loop.count + 1, state | {name: array}, burst, is_done)

    def run(fixed: Tree, state: Tree) -> Tree:
        padding = ~layout.to_tiles(jnp.ones(layout.shape, bool))
        end = lax.while_loop(
            lambda loop: (loop.count <= max_rounds) & ~loop.is_done.all(),
            functools.partial(one_round, fixed),
            _Loop(jnp.int32(0), state["state"], jnp.zeros_like(goal), padding),
        )
        return {"state": end.state, "is_done": end.is_done}

    result = on_tiles(
        run, layout, fixed, {"state": state, "is_done": jnp.zeros(layout.shape, bool)}
    )
    return result["state"], result["is_done"]
