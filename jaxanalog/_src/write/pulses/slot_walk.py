"""Walking the slots of a batch's stochastic trains, a block at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.arrays import WORD, SetBits, pack_bits
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import Own
from jaxanalog._src.write.pulses.block import Block
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.trains import Slots, Trains, make_trains, pick

_MAX_BLOCK_WORDS = 8
_MAX_WINDOW_WORDS = 256

_Apply = Callable[[Own, Block, Array], Own]


def walk(apply: _Apply, state: Own, batch: Batch, step: float) -> Own:
    """Return the state after `apply(state, block, number)` on each block in turn."""
    trains, words = make_trains(batch, step), -(-batch.rows * batch.slots // WORD)
    if words <= _MAX_BLOCK_WORDS or batch.is_part:  # Parts must number their slots alike.
        return _walk_all(apply, state, trains, min(words, _MAX_BLOCK_WORDS))
    return _walk_active(apply, state, trains, min(words, _MAX_WINDOW_WORDS))


def _walk_all(apply: _Apply, state: Own, trains: Trains, words: int) -> Own:
    def block(count: Array, state: Own) -> Own:
        slots = trains.slots(count, words)
        fires = (lines.fires(slots, count) for lines in (trains.inputs, trains.outputs))
        return apply(state, Block.of(trains, slots, *fires), count)

    return loops.fori_loop(0, trains.parts(words), block, state)


def _walk_active(apply: _Apply, state: Own, trains: Trains, words: int) -> Own:
    """Skip the slots in which one side is silent, as it is in most of a convolution's.

    The side with fewer lines is drawn for a whole window of slots. The other is drawn only for
    the slots in which the first fires, and those are packed into blocks.
    """
    order = 1 if trains.inputs.values.shape[-1] < trains.outputs.values.shape[-1] else -1
    narrow, wide = (trains.inputs, trains.outputs)[::order]
    size = _MAX_BLOCK_WORDS * WORD

    def window(part: Array, carry: tuple[Own, Array]) -> tuple[Own, Array]:
        state, done = carry
        slots = trains.slots(part, words)
        drawn = narrow.fires(slots, part)
        active = jax.vmap(SetBits.of)(jnp.bitwise_or.reduce(drawn, axis=-1).reshape(-1, words))

        def block(count: Array, state: Own) -> Own:
            taken = jax.vmap(lambda tile: tile.take(count * size, size))(active)
            position, exists = (a.reshape(*drawn.shape[:3], -1, WORD) for a in taken)
            kept = Slots(pick(lax.collapse(slots.row, 3)[..., None], position)[..., 0], exists)
            bits = pick(drawn, position // WORD) >> jnp.uint32(position % WORD)[..., None]
            fires = pack_bits(bits & 1, axis=4), wide.fires(kept, done + count)
            return apply(state, Block.of(trains, kept, *fires[::order]), done + count)

        blocks = -(-active.ends[:, -1].max() // size)
        return loops.fori_loop(0, blocks, block, state), done + blocks

    return loops.fori_loop(0, trains.parts(words), window, (state, jnp.int32(0)))[0]
