"""What one call of a layer does about its mode, its noise and its input ranges.

A front end describes the call in a `Caller`, and decides none of this itself.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import fingerprints, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.jax import meshes, replicas, tracing_modes
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.converters.io_config import is_random
from jaxanalog._src.read.crossbar import input_ranges
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.passes import Seeds
from jaxanalog._src.read.crossbar.tile_config import is_perturbed, needs_key
from jaxanalog._src.traces.layer_inputs import Unfold

READS, WEIGHTS = "noise", "weight_noise"
"""The names of the two streams of keys."""
_fingerprint = cost_events.simulation(fingerprints.of)


class Caller(NamedTuple):
    """What a front end knows about one call of a layer.

    Attributes:
        name: What messages call the layer.
        key: Returns the key of the stream `READS` or `WEIGHTS`, or raises. Both may be the same.
        training: The mode. With None the layer trains while its kernel is being differentiated.
        to_evaluate: How the user leaves training mode, for messages.
        store: Keeps input ranges and their counts, by name. They warm up only if it is given.
        holds_weight_noise: Whether calls with one key share their weight noise, as the steps of a
            sequence do. Otherwise other inputs get another draw.
    """

    name: str
    key: Callable[[str], Any]
    training: bool | None
    to_evaluate: str
    store: Callable[[Tree], None] | None = None
    holds_weight_noise: bool = True


def draws_weight_noise(caller: Caller, crossbar: Crossbar) -> bool:
    """Return whether a call draws weight noise. A programmed layer cannot train."""
    if crossbar.programming is None:
        return is_perturbed(crossbar.tile_in_call, caller.training is not False)
    if caller.training:
        raise ValueError(
            f"{caller.name} is programmed, and is in training mode, but its devices are written"
            f" once; {caller.to_evaluate}, and train what was passed to program"
        )
    return False


def _batch(state: Any, data: Any, crossbar: Crossbar) -> replicas.Batch:
    identity = meshes.automatic(fingerprints.of_sample, crossbar.kernel)
    return replicas.Batch.of(state, data, identity)


def with_ranges(
    crossbar: Crossbar, x: Array, unfold: Unfold | None = None, caller: Caller | None = None
) -> Crossbar:
    """Return the crossbar with the input ranges for these inputs, and let the caller's warm up."""
    config, layout = crossbar.placement.tile.input_range, crossbar.placement.kernel_layout
    if not (config and config.warm_up and x.size) or crossbar.placement.tile.bypass:
        return crossbar
    stored, count = crossbar.input_range, crossbar.warm_up_calls
    store = caller.store if caller else None
    if (
        crossbar.programming is not None
        or crossbar.tile_in_call.bypass
        or crossbar.range_count is None
    ):
        store = None
    batch = _batch(count if store else (stored, count), x, crossbar)

    def measured(x: Array, stored: Array, count: Array, identity: Array, is_warming: Array) -> Any:
        rows = unfold(x) if unfold else x
        anchor = stored + identity if store else None  # What is kept has no axis for the lanes.
        spread = input_ranges.Spread.of(rows, layout, batch._replace(identity=identity), anchor)
        return input_ranges.in_call(config, stored, count, spread, is_warming)

    is_undecided = store and caller and caller.training is None
    is_warming = tracing_modes.is_differentiated(crossbar.kernel) if is_undecided else bool(store)
    limit, *kept = meshes.automatic(measured, x, stored, count, batch.identity, is_warming)
    if store:
        store(dict(zip(("input_range", "range_count"), kept, strict=True)))
    return replace(crossbar, input_range=limit)


def seeds(caller: Caller, crossbar: Crossbar, x: Array, is_noisy: bool) -> Seeds:
    """Return the seeds of both passes, for the inputs `x`. `is_noisy` asks for weight noise.

    A transformation can keep a stream's count from getting out, and then its key comes again. So a
    seed also depends on the weights, and on what is read. Replicas that share a key get reads of
    their own, and one draw of weight noise for all.
    """
    tile, quiet = crossbar.tile_in_call, jnp.zeros(2, jnp.uint32)
    if not (needs_key(tile) or is_noisy):
        return Seeds(quiet, quiet, quiet)
    wanted = {READS: needs_key(tile), WEIGHTS: is_noisy}
    keys = {stream: caller.key(stream) for stream in wanted if wanted[stream]}
    batch = _batch(keys, (x, crossbar), crossbar)
    weights = fingerprints.word(batch.identity, digits=9)
    inputs = meshes.automatic(_fingerprint, x, batch.number * len(x))

    forward = backward = noise = quiet
    if needs_key(tile):
        pair = prng.seeds(keys[READS], 2)
        forward, backward = (prng.fork(seed, weights, batch.number) for seed in pair)
        forward = fingerprints.forked(forward, inputs) if is_random(tile.forward) else forward
        backward = fingerprints.forked(backward, inputs) if is_random(tile.backward) else backward
    if not (is_noisy and tile.weight_noise):
        return Seeds(forward, backward, noise)
    noise = prng.fork(prng.seeds(keys[WEIGHTS]), "weight noise", weights)
    if not caller.holds_weight_noise:
        noise = fingerprints.forked(noise, batch.total(inputs))
    if tile.weight_noise.per_sample:
        noise = prng.fork(noise, batch.number)
    is_undecided = caller.training is None and not tile.weight_noise.in_evaluation
    is_training = tracing_modes.is_differentiated(crossbar.kernel) if is_undecided else None
    return Seeds(forward, backward, noise, is_training)


def for_errors(seeds: Seeds, crossbar: Crossbar, d: Array) -> Seeds:
    """Return the seeds with which the backward pass reads the errors `d`."""
    tile = crossbar.placement.tile
    if tile.bypass or not is_random(tile.backward):
        return seeds
    return seeds._replace(backward=fingerprints.forked(seeds.backward, _fingerprint(d)))


def for_sequence(key: Array, inputs: Array) -> Array:
    """Return the key of the weight noise that lasts for one sequence."""
    batch = replicas.Batch.of(key, inputs, jnp.float32(0))
    sums = batch.total(meshes.automatic(_fingerprint, inputs, batch.number * len(inputs)))
    seeds = jax.vmap(lambda key: fingerprints.forked(prng.seeds(key), sums))(key.ravel())
    return prng.as_key(seeds).reshape(key.shape)
