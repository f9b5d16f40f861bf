"""Where an NNX layer's noise comes from."""

import jax
from flax import nnx
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.read.crossbar.layer_state import Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig, is_perturbed, needs_key

STREAM = "noise"


class Stream(nnx.RngStream):
    """A layer's own stream, or those of stacked layers."""

    def keys(self) -> Array:
        """Return the next key of each layer."""
        # `nnx.split_rngs` replaces the axes of the keys, but adds to those of the counts.
        keys, counts = self.key[...], self.count[...].reshape(self.key.size, -1)[:, 0]
        self.count[...] += 1
        return jax.vmap(jax.random.fold_in)(keys.ravel(), counts).reshape(keys.shape)

    def __call__(self) -> Array:
        """Return one key, even of a stack, as a model's own `nnx.split_rngs` expects."""
        return self.keys().ravel()[0] if self.count.ndim else super().__call__()


def needs_stream(tile: TileConfig) -> bool:
    """Return whether a layer on these tiles can draw noise."""
    return needs_key(tile) or is_perturbed(tile, training=True)


def draws(tile: TileConfig) -> bool:
    """Return whether it draws noise, or fixed variations."""
    return needs_stream(tile) or "periphery" in Placement(tile, (1, 1)).array_specs


def source(rngs: nnx.Rngs | None) -> nnx.RngStream:
    """Return the stream from which layers take theirs."""
    checks.optional(checks.instance)("rngs", rngs, kind=nnx.Rngs, example="nnx.Rngs(0)")
    for name in (STREAM, "default"):
        if rngs is not None and name in rngs:
            return rngs[name]
    raise ValueError(
        f"a noisy tile needs the RNG stream {STREAM!r} or a default one;"
        f" pass rngs=nnx.Rngs(0) or nnx.Rngs(params=0, {STREAM}=1)"
    )


def own_stream(rngs: nnx.Rngs) -> Stream:
    """Return the stream of a layer that is being built."""
    stream = source(rngs)
    if stream is not rngs.params:
        return Stream(stream(), tag=STREAM)
    # Drawing a key would give later layers other initial weights than in the digital twin.
    # The count is new for each layer, since its kernel has just drawn from the stream.
    aside = jax.random.fold_in(stream.key[...], 2**32 - 1)
    return Stream(jax.random.fold_in(aside, stream.count[...]), tag=STREAM)
