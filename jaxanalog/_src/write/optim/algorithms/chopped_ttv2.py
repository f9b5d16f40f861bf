"""TTv2 with choppers: signs on the fast array's lines, which are undone when it is read."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read.line_reads import across
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.device_state import AlgorithmState, Fixed
from jaxanalog._src.write.optim.algorithms.segments import Transfer
from jaxanalog._src.write.optim.algorithms.transfers import Processed
from jaxanalog._src.write.optim.algorithms.ttv2 import TTv2
from jaxanalog._src.write.optim.transformation import Transformation, in_memory, make_rule
from jaxanalog._src.write.pulses.drives import Batch


def chopped_ttv2(
    learning_rate: optax.ScalarOrSchedule,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: object,
) -> Transformation:
    """TTv2 whose lines change sign now and then, so that an offset in the fast array cancels.

    A line's inputs are multiplied by its chopper on their way to the fast array, and so are its
    readings on their way to the buffer. The gradient keeps its sign, and an offset alternates:

        A <- A - rate (chopper x).T @ d
        H[line] <- H[line] + gain chopper[line] A[line]

    Each `chopper` is 1 or -1. The fast array `A` is in device units, and the buffer `H` in pulses.
    `rate` and `gain` are the factors in the equations of `ja.optim.ttv2`, whose arguments and
    settings this also takes. Source: Rasch et al., Nat. Commun. 15, 7133 (2024).

    Keyword Args:
        chop_probability: The chance that a line's sign flips after it has been read; 0.1, unless
            `chop_period` is given.
        chop_period: Flip each sign after every so many of its reads; None.
        cross_chop_probability: The chance that the sign of each line that crosses the read lines
            flips, once all of its tile's lines have been read; None.
    """
    rule = make_rule(ChoppedTTv2, device, settings)
    return in_memory(rule, learning_rate, key, device_key, digital)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Chopping(TTv2):
    """The base of the rules with choppers. Each device is stored with its line's sign."""

    chop_probability: float | None = setting(None, checks.number, at_least=0, at_most=1)
    chop_period: int | None = setting(None, checks.integer, at_least=2, at_most=2**16)

    @property
    def sweeps_per_cycle(self) -> int:
        return self.chop_period or 1

    @property
    def flip_probability(self) -> float | None:
        """The probability that a line's sign flips after any read."""
        return self.chop_probability

    def restarted(self, state: AlgorithmState, like: Array) -> AlgorithmState:
        chopper = jnp.ones(like.shape, jnp.int8)
        return dataclasses.replace(super().restarted(state, like), chopper=chopper)

    def sign(self, state: AlgorithmState, name: str) -> Array:
        return _product(state.chopper, state.cross_chopper)

    def with_rates(
        self, state: AlgorithmState, batch: Batch, rate: Array
    ) -> tuple[AlgorithmState, Batch]:
        # A line has one sign. If a user has set several, its first device's counts.
        def along_lines(signs: Array | None, axis: int) -> Array | None:
            if signs is None:
                return None
            return jnp.broadcast_to(_first_devices(signs, axis), signs.shape)

        state = dataclasses.replace(
            state,
            chopper=along_lines(state.chopper, self.axis),
            cross_chopper=along_lines(state.cross_chopper, across(self.axis)),
        )
        return super().with_rates(state, batch, rate)

    def chopped(self, state: AlgorithmState, batch: Batch) -> Batch:
        for chopper, axis in [(state.chopper, self.axis), (state.cross_chopper, across(self.axis))]:
            if chopper is not None:
                signs = _first_devices(chopper, axis).transpose(0, 2, 3, 1, 4)
                batch = batch.lines_times(axis, signs.reshape(*signs.shape[:3], 1, -1))
        return batch

    def read_signs(self, state: AlgorithmState, transfer: Transfer) -> Array:
        """Return the signs of the devices that a transfer reads."""
        return _product(*transfer.lines.take((state.chopper, state.cross_chopper)))

    def flipped(
        self, seed: Array, state: AlgorithmState, transfer: Transfer
    ) -> tuple[AlgorithmState, Array]:
        """Flip those of a transfer's lines that are due to. Return the state, and which flipped."""
        assert state.chopper is not None
        signs = transfer.lines.take(state.chopper)
        flips = jnp.zeros_like(transfer.lines.due)
        if self.chop_period:
            flips |= transfer.sweep % self.chop_period == self.chop_period - 1
        if self.flip_probability:
            draws = prng.uniform_like(prng.fork(seed, "chop"), _first_devices(signs, self.axis))
            flips |= draws < self.flip_probability
        chopper = transfer.lines.put(state.chopper, jnp.where(flips, -signs, signs))
        return dataclasses.replace(state, chopper=chopper), flips


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ChoppedTTv2(Chopping):
    """The settings of `ja.optim.chopped_ttv2`, which buffers each reading times its sign."""

    cross_chop_probability: float | None = setting(None, checks.number, at_least=0, at_most=1)

    @property
    def flip_probability(self) -> float | None:
        is_unset = self.chop_probability is None and self.chop_period is None
        return 0.1 if is_unset else self.chop_probability

    def restarted(self, state: AlgorithmState, like: Array) -> AlgorithmState:
        signs = jnp.ones(like.shape, jnp.int8) if self.cross_chop_probability else None
        return dataclasses.replace(super().restarted(state, like), cross_chopper=signs)

    def process_reading(
        self, seed: Array, fixed: Fixed, state: AlgorithmState, transfer: Transfer, reading: Array
    ) -> Processed:
        reading *= self.read_signs(state, transfer)
        state, _ = self.flipped(seed, state, transfer)
        return super().process_reading(seed, fixed, state, transfer, reading)

    def after_sweeps(self, seed: Array, state: AlgorithmState, is_swept: Array) -> AlgorithmState:
        if not self.cross_chop_probability or (signs := state.cross_chopper) is None:
            return state
        draws = prng.uniform_like(seed, _first_devices(signs, across(self.axis)))
        flips = is_swept & (draws < self.cross_chop_probability)
        return dataclasses.replace(state, cross_chopper=jnp.where(flips, -signs, signs))


def _product(chopper: Array | None, cross_chopper: Array | None) -> Array:
    """Return each device's sign, which is the product of the signs of its two lines."""
    assert chopper is not None
    return chopper * (1 if cross_chopper is None else cross_chopper)


def _first_devices(a: Array, axis: int) -> Array:
    """Return the first device of each input line, or of each output line, as `axis` says."""
    return lax.slice_in_dim(a, 0, 1, axis=across(axis))
