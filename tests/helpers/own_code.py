"""A user's models and data, for `jaxanalog run`."""

import numpy as np
from flax import linen as nn
from flax import nnx


def signs():
    x = np.random.default_rng(0).normal(size=(160, 3))
    return (x[:128], x[:128, 0] > 0), (x[128:], x[128:, 0] > 0)


def tied(rngs, input_shape, classes):
    shared = nnx.Linear(*input_shape, *input_shape, rngs=rngs)
    norm, head = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Linear(3, classes, rngs=rngs)
    return nnx.Sequential(shared, nnx.Dropout(0.1, rngs=rngs), shared, norm, head)


class Linen(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dropout(0.1, deterministic=not train)(x))
        return nn.Dense(self.classes)(x)


def too_narrow(rngs):
    return nnx.Linear(3, 1, rngs=rngs)


def too_wide(rngs):
    return nnx.Linear(4, 2, rngs=rngs)
