"""The engine for a GPU: a Pallas kernel, in which each block of devices walks the words by itself.

Devices are independent once the trains are drawn. So a block keeps its state in registers, and its
loops, whose lengths depend on the data, run on the card without the host.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas
from jax.experimental.pallas import triton
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.arrays import divided, map_arrays
from jaxanalog._src.base.jax.interpreter import Evaluator, Value, as_arrays
from jaxanalog._src.base.jax.jaxprs import Program, type_of
from jaxanalog._src.hardware.devices.device import DeviceArrays
from jaxanalog._src.write.pulses.array_walk import in_blocks
from jaxanalog._src.write.pulses.drives import Gate
from jaxanalog._src.write.pulses.exact_replay import Target, recorded
from jaxanalog._src.write.pulses.trains import Trains
from jaxanalog._src.write.pulses.words import Block, OneWayPulses, Word

_DEVICES = 128
"""The devices of a block. One warp takes them, so its loops' tests need no barrier."""


def walk(
    state: DeviceArrays,
    target: Target,
    source: Trains | OneWayPulses,
    most: int,
    is_interpreted: bool,
) -> DeviceArrays:
    """Return the state after the pulses, which fill at most `most` words."""
    return in_blocks(functools.partial(_launch, is_interpreted), state, target, source, most)


def _launch(
    is_interpreted: bool,
    state: DeviceArrays,
    target: Target,
    pulses: Block | OneWayPulses,
    first: Array,
    count: Array | int,
) -> DeviceArrays:
    """Return the state after `count` words, which are numbered from `first` on."""
    shape, size = state["w"].shape, state["w"].size
    in_tiles, inputs, groups, out_tiles, outputs = shape
    numbers = jnp.array([first, count, *(target.gate or ())], jnp.int32)

    def kernel(
        seed: Array,
        numbers: Array,
        fixed: DeviceArrays,
        pulses: Block | OneWayPulses,
        old: DeviceArrays,
        new: dict[str, jax.Ref],
    ) -> None:
        # Threads past the last device repeat its work, and store the same result.
        index = pallas.program_id(0) * _DEVICES + lax.iota(jnp.int32, _DEVICES)
        index = jnp.minimum(index, size - 1)
        rest, output = divided(index, outputs)
        rest, beside = divided(rest, groups * out_tiles)
        in_tile, line = divided(rest, inputs)
        tile = in_tile * (groups * out_tiles) + beside
        position = (tile * inputs + line) * outputs + output  # As in `exact_replay.numbered`.

        def word_of(number: Array) -> Word:
            if isinstance(pulses, OneWayPulses):
                return OneWayPulses(pulses.signed[index]).word(number)
            table = number * (in_tiles * groups * out_tiles) + tile
            x = map_arrays(lambda words: words[table * inputs + line], pulses.inputs)
            d = map_arrays(lambda words: words[table * outputs + output], pulses.outputs)
            return Word.coinciding(x, d)

        gate = target.gate and Gate(numbers[2] != 0, numbers[3] != 0)
        fixed, state = map_arrays(lambda a: a[index], (fixed, old))
        # Triton cannot index an array that is in registers, so the seed is a pair.
        own = _InKernel(target.device, (seed[0], seed[1]), fixed, gate)  # type: ignore[arg-type]

        def step(i: Array, state: DeviceArrays) -> DeviceArrays:
            word = word_of(i).through(gate)
            return own.replay(recorded(state, word.counts), word, numbers[0] + i, position)

        for name, a in lax.fori_loop(np.int32(0), numbers[1], step, state).items():
            new[name][index] = a

    def flat_type(a: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (size,), a.dtype, manual_axis_type=jax.typeof(a).manual_axis_type
        )

    operands = map_arrays(jnp.ravel, (target.fixed, pulses, state))
    new = pallas.pallas_call(
        kernel,
        out_shape=[map_arrays(flat_type, state)],
        grid=(pallas.cdiv(size, _DEVICES),),
        compiler_params=triton.CompilerParams(num_warps=1, num_stages=1),
        interpret=is_interpreted,
        name="pulses",
    )(target.seed, numbers, *operands)[0]
    return {name: a.reshape(shape) for name, a in new.items()}


class _InKernel(Target):
    """A target that types the Python numbers in a `where`, which Pallas would take for flags."""

    def next_pulse(
        self, state: DeviceArrays, word: Word, number: Array, position: Array
    ) -> tuple[DeviceArrays, Word]:
        def typed(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
            (which, *cases), dtype = as_arrays(operands), type_of(eqn.outvars[0]).dtype
            return [lax.select_n(which, *(jnp.asarray(case, dtype) for case in cases))]

        untyped = functools.partial(super().next_pulse, state, word, number, position)
        program, shapes = jax.make_jaxpr(untyped, return_shape=True)()
        results = Evaluator({"select_n": typed}, None).run(Program.of(program), [])
        new: tuple[DeviceArrays, Word] = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return new
