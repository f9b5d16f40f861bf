"""Generating tokens one at a time, with a cache of attention's keys and values."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.function.analog_function import AnalogFunction

Decoder = Callable[..., tuple[Array, PyTree]]


def generate(
    decoder: Decoder,
    params: PyTree,
    prompt: ArrayLike,
    cache: PyTree,
    *,
    tokens: int,
    key: Array | None = None,
    temperature: float = 0.0,
) -> Array:
    """Return the tokens that follow a prompt, `[batch, tokens]`. The loop is compiled once.

    Args:
        decoder: `decoder(params, tokens, cache)` returns `(logits, cache)`, as the function of
            `ja.torch.decoder` does. Or the `apply` that `ja.convert` has made of such a function.
        params: The decoder's parameters.
        prompt: Token numbers, `[batch, length]`, without padding.
        cache: The empty cache, with room for the prompt and for the new tokens.
        tokens: The number of tokens to generate.
        key: The source of the tiles' noise, and of the sampling.
        temperature: With 0 each token is the likeliest one. Otherwise it is sampled.

    >>> def count_on(params, tokens, cache):
    ...     return jax.nn.one_hot(tokens + 1, 10), cache
    >>> generate(count_on, None, jnp.array([[3, 4]]), None, tokens=3).tolist()
    [[5, 6, 7]]
    """
    tokens, prompt = checks.integer("tokens", tokens, at_least=1), jnp.asarray(prompt)
    temperature = checks.number("temperature", temperature, at_least=0)
    if prompt.ndim != 2 or not prompt.size or not jnp.issubdtype(prompt.dtype, jnp.integer):
        raise ValueError(f"prompt is {checks.describe(prompt)}; use token numbers, [batch, length]")
    key = checks.key("key", key) if temperature or key is not None else None
    found, is_finite = _generate(decoder, tokens, temperature, params, prompt, cache, key)
    if checks.is_anywhere(~is_finite):
        raise ValueError(
            f"the logits became NaN; give the cache room for {prompt.shape[1] + tokens - 1} tokens,"
            " and use token numbers that the model has"
        )
    return jnp.where(is_finite, found, -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    decoder: Decoder,
    count: int,
    temperature: float,
    params: PyTree,
    prompt: Array,
    cache: PyTree,
    key: Array | None,
) -> tuple[Array, Array]:
    """Return the new tokens, and whether no logit was NaN."""

    def step(
        carry: tuple[Array, PyTree], turn: Array | int
    ) -> tuple[tuple[Array, PyTree], tuple[Array, Array]]:
        if isinstance(decoder, AnalogFunction):  # One key, so that cached tokens keep their noise.
            logits, cache = decoder.at_turn(turn, params, key, carry, {})
        else:
            logits, cache = decoder(params, *carry)
        last = logits[:, -1].astype(jnp.float32)
        if temperature and key is not None:
            chosen = jax.random.categorical(jax.random.fold_in(key, turn), last / temperature)
        else:
            chosen = last.argmax(-1)
        new = chosen[:, None].astype(prompt.dtype)
        return (new, cache), (new[:, 0], ~jnp.isnan(last).any())

    carry, (first, is_finite) = step((prompt, cache), 0)
    scanned: PyTree = lax.scan(step, carry, jnp.arange(1, count))  # type: ignore[arg-type]
    rest, are_finite = scanned[1]
    return jnp.concatenate([first[None], rest]).T, is_finite & are_finite.all()
