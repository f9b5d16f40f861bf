"""GPT-2 (Radford et al., 2019) in Flax, with the weights of a model on Hugging Face."""

import json

import jax
import jax.numpy as jnp
import safetensors.numpy
from flax import nnx
from jax import Array
from pretrained import file_of

import jaxanalog as ja

MODEL = "distilbert/distilgpt2"
FIXED = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}
LAYOUT = ja.TorchLayout(
    rename={
        r"\.qkv\.": ".attn.c_attn.",
        r"\.out\.": ".attn.c_proj.",
        r"\.up\.": ".mlp.c_fc.",
        r"\.down\.": ".mlp.c_proj.",
    },
    transposed=["h.*.c_*.weight"],
    ignore=["*.attn.bias", "*.attn.masked_bias", "lm_head.weight"],  # Masks, and the tied head.
)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.qkv, self.out = (
            nnx.Linear(width, 3 * width, rngs=rngs),
            nnx.Linear(width, width, rngs=rngs),
        )
        self.up, self.down = (
            nnx.Linear(width, 4 * width, rngs=rngs),
            nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x: Array) -> Array:
        qkv = self.qkv(self.ln_1(x)).reshape(*x.shape[:-1], 3 * self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, -2), is_causal=True)
        x += self.out(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT2(nnx.Module):
    """The blocks are stacked, so that one is compiled."""

    def __init__(self, config: dict, rngs: nnx.Rngs) -> None:
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        stack = nnx.vmap(lambda rngs: Block(width, config["n_head"], rngs))
        self.h = nnx.split_rngs(splits=config["n_layer"])(stack)(rngs)
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        """Return the logits of each next token, for `[n, length]`."""
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1])[None])
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.h)
        return self.wte.attend(self.ln_f(x))


def load(source: str = MODEL) -> GPT2:
    """Return the trained network."""
    config = json.loads(file_of(source, "config.json").read_bytes())
    for name, value in FIXED.items():
        if config.get(name, value) != value:
            raise SystemExit(f"{source} has {name} = {config[name]}; this GPT-2 needs {value}")
    stored = safetensors.numpy.load_file(file_of(source, "model.safetensors"))
    weights = {key.removeprefix("transformer."): array for key, array in stored.items()}
    return ja.nnx.from_torch(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))), weights, LAYOUT)
