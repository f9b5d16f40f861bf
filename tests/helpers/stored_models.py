"""The models of the samples in `formats/1`, as a user would build them again to load those."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import jaxanalog as ja

X = np.cos(np.arange(32, dtype="f")).reshape(8, 4)


def linen_network(seed):
    tile = ja.TileConfig(forward=ja.IO(dac_bound=1), input_range=ja.InputRange(), max_inputs=2)
    digital, key = nn.Sequential([nn.Dense(3), jnp.tanh, nn.Dense(2)]), jax.random.key(seed)
    return ja.linen.convert(digital, tile, digital.init(key, X), X, key=key)


def layer(seed, tile=ja.presets.inference_tile):
    return ja.nnx.AnalogLinear(4, 3, tile=tile, rngs=nnx.Rngs(seed))


def hardware_aware(seed):
    changes = {"input_range.warm_up": 10, "weight_noise": ja.WeightNoise(additive=0.04)}
    model = layer(seed, ja.presets.inference_tile.replace(changes))
    return model, nnx.Optimizer(model, ja.optim.hardware_aware(optax.adam(0.01)), wrt=nnx.Param)


def tile(seed):
    device = ja.devices.SoftBounds(step=0.01, step_variation=0.2)
    config = ja.TileConfig(weight_scaling=ja.WeightScaling())
    return ja.tile.init(jax.random.key(seed), X[seed : seed + 4, :3], config, device=device)


def quarters(key, y):
    return jnp.round(4 * y) / 4


def scaled(gain):
    def adc(key, y):
        return gain * y

    return adc


ADCS = {"function": quarters, "lambda": lambda key, y: jnp.round(2 * y) / 2, "closure": scaled(2)}


def converting(adc, seed):
    config = ja.TileConfig(forward=ja.IO(adc_function=adc, adc_bound=10.0))
    return ja.tile.init(None, X[seed : seed + 4, :3], config)
