"""Small digital models of every kind that converts, with the shapes of their inputs."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

BIASED = {"bias_init": nn.initializers.normal(0.3)}
MASK = np.arange(24, dtype="f").reshape(2, 3, 4) % 3 / 2


class TiedHead(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.embed.attend(x + self.embed(jnp.arange(len(x))))


class Stack(nnx.Module):
    def __init__(self, rngs, layers=3, width=4):
        @nnx.split_rngs(splits=layers)
        @nnx.vmap
        def make(rngs):
            return nnx.Sequential(nnx.Linear(width, width, rngs=rngs, **BIASED), jnp.tanh)

        self.blocks = make(rngs)

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)


def _bidirectional(rngs):
    cells = nnx.GRUCell(3, 2, rngs=rngs), nnx.SimpleCell(3, 2, rngs=rngs)
    return nnx.Bidirectional(*map(nnx.RNN, cells))


NNX = {
    "general": (
        lambda r: nnx.LinearGeneral(
            (3, 2), (2, 2), axis=(1, -1), batch_axis={0: 2}, rngs=r, **BIASED
        ),
        (2, 3, 4, 2),
    ),
    "einsum": (
        lambda r: nnx.Einsum("...nd,hdn->...nh", (4, 3, 2), (2, 4), rngs=r, **BIASED),
        (5, 2, 3),
    ),
    "depthwise": (
        lambda r: nnx.Conv(3, 6, (2, 2), feature_group_count=3, rngs=r, **BIASED),
        (2, 3, 3, 3),
    ),
    "transposed": (
        lambda r: nnx.ConvTranspose(3, 4, 3, 2, transpose_kernel=True, rngs=r, **BIASED),
        (2, 4, 3),
    ),
    "attention": (
        lambda r: nnx.MultiHeadAttention(2, 4, decode=False, rngs=r, **BIASED),
        (2, 3, 4),
    ),
    "lstm": (lambda r: nnx.RNN(nnx.LSTMCell(3, 3, rngs=r)), (2, 4, 3)),
    "optimized lstm": (lambda r: nnx.RNN(nnx.OptimizedLSTMCell(3, 3, rngs=r)), (2, 4, 3)),
    "bidirectional": (_bidirectional, (2, 4, 3)),
    "tied head": (TiedHead, (4, 3)),
    "stack": (Stack, (2, 4)),
}


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(x.shape[-1], **BIASED)(x)), None


class Scanned(nn.Module):
    """Its lift names neither the tiles' streams nor their collection."""

    @nn.compact
    def __call__(self, x):
        lift = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return lift(name="blocks")(x, None)[0]


def _mapped():
    lift = nn.vmap(
        nn.Dense,
        in_axes=None,
        axis_size=3,
        variable_axes={"params": 0},
        split_rngs={"params": True},
    )
    return nn.Sequential([lift(4, **BIASED)])


LINEN = {
    "general": (lambda: nn.DenseGeneral((2, 2), (1, -1), batch_dims=(0,), **BIASED), (2, 3, 4, 2)),
    "einsum": (lambda: nn.Einsum((4, 3, 2), "...nd,hdn->...nh", **BIASED), (5, 2, 3)),
    "depthwise": (lambda: nn.Conv(6, (2, 2), feature_group_count=3, **BIASED), (2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose(4, 2, 2, mask=MASK, **BIASED), (2, 4, 3)),
    "local": (lambda: nn.ConvLocal(2, (2, 2), padding="VALID", **BIASED), (2, 3, 4, 3)),
    "attention": (lambda: nn.MultiHeadAttention(2, **BIASED), (2, 3, 4)),
    "lstm": (lambda: nn.RNN(nn.LSTMCell(3)), (2, 4, 3)),
    "optimized lstm": (lambda: nn.RNN(nn.OptimizedLSTMCell(3)), (2, 4, 3)),
    "bidirectional": (
        lambda: nn.Bidirectional(nn.RNN(nn.GRUCell(3)), nn.RNN(nn.SimpleCell(3))),
        (2, 4, 3),
    ),
    "scanned": (Scanned, (2, 4)),
    "mapped": (_mapped, (2, 4)),
}
