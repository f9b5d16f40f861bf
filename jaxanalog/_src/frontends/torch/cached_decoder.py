"""A Hugging Face language model as a JAX function with a cache of keys and values."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax import Array

from jaxanalog._src.base import checks, extras
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.torch import aten_layers, tensors
from jaxanalog._src.frontends.torch.exported_graph import OPERATIONS
from jaxanalog._src.frontends.torch.torch_function import Params, TorchFunction

Tensors = list[torch.Tensor]
_TRIED = 3
"""The number of tokens on which a cache is compared with the model's plain pass."""


class Cache(NamedTuple):
    """The keys and values of the tokens so far, in arrays of a fixed size.

    Attributes:
        length: The number of tokens that it holds.
        keys: For each layer, `[batch, heads, room, size]`.
        values: For each layer, `[batch, heads, room, size]`.
    """

    length: Array
    keys: list[Array]
    values: list[Array]


def decoder(module: torch.nn.Module) -> tuple["Decoder", Params]:
    """Return `(function, params)` for a causal language model of Hugging Face's transformers.

    `function(params, tokens, cache)` returns `(logits, cache)`, and works only on the new tokens.
    `function.empty_cache(batch, room)` makes the first cache, in the module's type of floats. Put
    the function on tiles with `ja.convert`, and run it with `ja.models.generate`.

    >>> import transformers, jaxanalog as ja
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
    >>> function, params = ja.torch.decoder(transformers.GPT2LMHeadModel(config))
    >>> logits, cache = function(params, jnp.array([[1, 2, 3]]), function.empty_cache(1, 16))
    >>> logits.shape, int(cache.length)
    ((1, 3, 50257), 3)
    """
    extras.require("ja.torch.decoder", "transformers", "transformers")
    function = Decoder(module)
    return function, function.params()


class Decoder(TorchFunction):
    """The function that `ja.torch.decoder` returns."""

    def __init__(self, module: torch.nn.Module) -> None:
        cached = functools.partial(aten_layers.attention, is_cached=True)
        super().__init__(module, _step, OPERATIONS | {"scaled_dot_product_attention": cached})
        self._checked_cache = functools.cache(functools.partial(_checked_cache, self.module))
        self._checked_cache(_TRIED)

    def empty_cache(self, batch: int, room: int) -> Cache:
        """Return a cache for so many sequences, with room for so many tokens in each."""
        batch, room = (
            checks.integer("batch", batch, at_least=1),
            checks.integer("room", room, at_least=1),
        )
        for name in ("max_position_embeddings", "sliding_window", "window_size"):
            if room > (limit := getattr(self.module.config, name, None) or room):
                raise ValueError(
                    f"room is {room}, and the model's {name} is {limit}; use at most that"
                )
        keys, values = (
            [
                jnp.zeros((batch, a.shape[1], room, a.shape[3]), tensors.jax_type(a.dtype))
                for a in part
            ]
            for part in self._checked_cache(max(room, _TRIED))
        )
        return Cache(jnp.int32(0), keys, values)

    def __call__(
        self, params: Mapping[str, Array], /, tokens: Array, cache: Cache
    ) -> tuple[Array, Cache]:  # type: ignore[override]
        """Return the logits of `tokens[batch, new]`, which are NaN if the cache has no room."""
        checks.instance("cache", cache, kind=Cache, example="function.empty_cache(batch, room)")
        batch, _, room, _ = cache.keys[0].shape
        if tokens.ndim != 2 or len(tokens) != batch or tokens.shape[1] > room:
            raise ValueError(
                f"tokens has shape {tokens.shape}; for this cache use [{batch}, up to {room}]"
            )
        logits, keys, values = super().__call__(params, tokens, *cache)
        length = cache.length + tokens.shape[1]
        return jnp.where(length <= room, logits, jnp.nan), Cache(length, keys, values)


def _step(
    module: PyTree, tokens: torch.Tensor, length: torch.Tensor, keys: Tensors, values: Tensors
) -> tuple[torch.Tensor, Tensors, Tensors]:
    """Run the model on new tokens, and return its logits with the new keys and values."""
    import transformers

    keys, values, first = list(keys), list(values), keys[0]
    places = length + torch.arange(tokens.shape[1], device=first.device)

    class Slots(transformers.DynamicCache):  # type: ignore[misc]
        def update(
            self,
            key: torch.Tensor,
            value: torch.Tensor,
            layer_idx: int,
            *args: object,
            **kwargs: object,
        ) -> tuple[torch.Tensor, torch.Tensor]:
            keys[layer_idx] = keys[layer_idx].index_copy(2, places, key)
            values[layer_idx] = values[layer_idx].index_copy(2, places, value)
            return keys[layer_idx], values[layer_idx]

    is_later = torch.arange(first.shape[2], device=first.device)[None] > places[:, None]
    mask = is_later.to(first.dtype) * torch.finfo(first.dtype).min
    logits = module(
        input_ids=tokens,
        attention_mask=mask.expand(len(tokens), 1, -1, -1),
        position_ids=places.expand(len(tokens), -1),
        cache=Slots(),
        use_cache=True,
    ).logits
    return logits, keys, values


def _checked_cache(module: PyTree, room: int) -> tuple[Tensors, Tensors]:
    """Return each layer's key and value for one token, after trying `_step` with so much room."""
    refusal = (
        f"module is a {type(module).__name__}, which does not decode with a plain cache of keys and"
        " values; use a causal language model such as GPT-2 or Llama, or ja.torch.to_jax"
    )
    tokens = torch.arange(1, _TRIED + 1, device=next(module.parameters()).device)[None]
    try:
        with torch.no_grad():
            whole = module(input_ids=tokens, use_cache=True)
            layers = whole.cache.layers
            keys, values = [one.keys for one in layers], [one.values for one in layers]
            # The last token is written again, into its own slot.
            padding = (0, 0, 0, room - _TRIED)
            cache = ([torch.nn.functional.pad(a, padding) for a in part] for part in (keys, values))
            last = _step(module, tokens[:, -1:], tokens[0, -2], *cache)[0]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(refusal) from error
    expected = whole.logits[:, -1:].float()
    if (last - expected).norm() > torch.finfo(last.dtype).eps ** 0.5 * expected.norm():
        raise ValueError(refusal)
    return [a[:, :, :1] for a in keys], [a[:, :, :1] for a in values]
