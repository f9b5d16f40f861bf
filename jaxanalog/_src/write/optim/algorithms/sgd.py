"""Stochastic gradient descent with pulsed updates."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.jax import loops
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.device_state import ONLY, AlgorithmState, CellState, Fixed
from jaxanalog._src.write.optim.algorithms.rule import Rule
from jaxanalog._src.write.optim.transformation import Transformation, in_memory, make_rule
from jaxanalog._src.write.pulses.drives import Batch


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: object,
) -> Transformation:
    """In-memory SGD: each row's input and error are sent to the tiles as pulse trains.

        W <- W - learning_rate x.T @ d

    That is the mean update on a constant-step device, in device units, for inputs `x` and errors
    `d`. Source: Gokmen and Vlasov, Front. Neurosci. 10, 333 (2016).

    The gradients must come from `ja.value_and_grad`, and `update` needs `params`. It returns
    the changes that the devices made, so a transformation that follows in a chain raises. A
    parameter whose trace is not finite becomes NaN, as it would under digital SGD.

    Args:
        learning_rate: A rate, or an optax schedule.
        device: The kind of device or cell that holds each analog weight.
        key: The source of the pulses, and of the devices unless `device_key` is given.
        device_key: The source of the devices: the same key gives the same chip.
        digital: The optimizer of the other parameters; by default `optax.sgd(learning_rate)`.
        **settings: The keyword arguments below, which every in-memory algorithm takes.

    Keyword Args:
        pulses: How pulse trains are made and applied; by default `ja.Pulses()`.
        count_pulses: Keep the last update's counts for `ja.probe.pulse_counts`; by default False.

    >>> import jax, jaxanalog as ja
    >>> params = ja.tile.init(None, jnp.zeros((3, 2)))
    >>> tx = ja.optim.sgd(0.25, ja.devices.ConstantStep(step=0.125), key=jax.random.key(0))
    >>> grads = ja.grad(lambda p: ja.tile.mvm(None, p, jnp.ones(3)).sum())(params)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> optax.apply_updates(params, updates).weights[0]
    Array([-0.25, -0.25], dtype=float32)
    """
    return in_memory(make_rule(Sgd, device, settings), learning_rate, key, device_key, digital)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Sgd(Rule):
    """The settings of `ja.optim.sgd`, and how it writes a batch: straight to its one array."""

    def write(
        self,
        seed: Array,
        fixed: Fixed,
        state: AlgorithmState,
        batch: Batch,
        rate: Array,
        layout: Layout,
    ) -> AlgorithmState:
        if not batch.rows:
            return state
        stage = self.first

        def send(seed: Array, cells: CellState, part: Batch) -> CellState:
            rows = part.counted.sum(dtype=jnp.int32)
            cells = stage.send(prng.fork(seed, "send"), fixed[ONLY], cells, part.times(rate))
            end_seed = prng.fork(seed, "end")
            return stage.finish(end_seed, fixed[ONLY], cells, layout, rows, jnp.sign(rows))

        period = stage.cell._rows_between_refreshes
        if period is None or batch.rows == 1:
            return state.with_arrays({ONLY: send(seed, state[ONLY], batch)})
        size = min(period, batch.rows)
        padded = batch.padded(size)

        def up_to_a_refresh(carry: tuple[Array, CellState]) -> tuple[Array, CellState]:
            start, cells = carry
            assert cells.since_refresh is not None
            part = padded.window(start, size)
            inside = jnp.cumsum(part.counted) <= jnp.maximum(period - cells.since_refresh, 1)
            cells = send(prng.fork(seed, start), cells, part.times(inside))
            return start + inside.sum(dtype=jnp.int32), cells

        start = (jnp.int32(0), state[ONLY])
        _, cells = loops.while_loop(lambda carry: carry[0] < batch.rows, up_to_a_refresh, start)
        return state.with_arrays({ONLY: cells})
