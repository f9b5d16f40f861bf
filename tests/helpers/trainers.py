"""A small network's training as a pure step in each API, and the ways of running it on devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import KEY, normal

import jaxanalog as ja

ALGORITHMS = (
    *("sgd", "tiki_taka", "buffered_transfer", "ttv2", "chopped_ttv2", "agad", "mixed_precision"),
)
METHODS = (*ALGORITHMS, "hardware_aware")
WAYS = ("pmap", "shard_map", "auto", "explicit")
DEVICE = ja.devices.SoftBounds(step=0.01, step_variation=0.2, cycle_noise=0.3)
AWARE = ja.presets.inference_tile.replace(weight_noise=ja.WeightNoise(additive=0.02))
WIDTH, BATCH, RATE = 8, 16, 0.5


def tile_for(method):
    return AWARE if method == "hardware_aware" else ja.presets.training_tile


def optimizer(method, device=DEVICE, key=KEY, **settings):
    if method == "hardware_aware":
        return ja.optim.hardware_aware(optax.adam(0.02), sigmas=2.5, **settings)
    rate = optax.sgd(RATE, 0.5) if method == "mixed_precision" else RATE
    return getattr(ja.optim, method)(rate, device, key=key, **settings)


def batch(step, rows=BATCH, width=WIDTH):
    x = normal(step, rows, width)
    return x, np.tanh(x[:, ::-1]) / 2


def _init(names):
    init = nn.initializers.normal(0.2)
    return init if names is None else nnx.with_partitioning(init, names)


class Chain(nn.Module):
    tile: ja.TileConfig
    width: int
    names: tuple
    dtype: object

    @nn.compact
    def __call__(self, x):
        for names in self.names:
            init = nn.with_partitioning(_init(None), names) if names else _init(None)
            options = {"tile": self.tile, "kernel_init": init, "dtype": self.dtype}
            x = jnp.tanh(ja.linen.AnalogDense(self.width, **options)(x))
        return x


class Trainer:
    """`start()` is a state, and `step(state, x, y, axis_name)` gives the next, and the loss.

    `names` has an entry for each layer: its kernel's sharding annotation, or None.
    """

    def __init__(self, api, method, tile=None, tx=None, names=(None,), width=WIDTH, dtype=None):
        self.api, self.tx, self.traces = api, tx or optimizer(method), method != "hardware_aware"
        self.fields = tile or tile_for(method), width, names, dtype
        self.module = Chain(*self.fields)

    def start(self, key=KEY):
        """Return the model and the optimizer, and in Linen the key of the noise."""
        tile, width, names, dtype = self.fields
        if self.api == "linen":
            variables = self.module.init(key, jnp.ones((2, width)))
            return variables, self.tx.init(variables["params"]), jnp.copy(key)
        options, layers = {"tile": tile, "dtype": dtype, "rngs": nnx.Rngs(key)}, []
        for one in names:
            layers += [
                ja.nnx.AnalogLinear(width, width, kernel_init=_init(one), **options),
                jnp.tanh,
            ]
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, self.tx, wrt=nnx.Param)

    def step(self, state, x, y, axis_name=None):
        options = {"axis_name": axis_name, "traces": self.traces}
        if self.api == "nnx":
            model, optimizer = nnx.clone(state)
            both = ja.nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2), **options)
            loss, grads = both(model)
            optimizer.update(model, grads)
            return (model, optimizer), loss
        variables, opt_state, key = state
        key, *keys = jax.random.split(key, 3)
        rngs = dict(zip(("noise", "weight_noise"), keys, strict=True))

        def loss_of(params):
            given = variables | {"params": params}
            out, new = self.module.apply(given, x, rngs=rngs, mutable=list(variables))
            return jnp.mean((out - y) ** 2), new

        (loss, new), grads = ja.value_and_grad(loss_of, has_aux=True, **options)(
            variables["params"]
        )
        updates, opt_state = self.tx.update(grads, opt_state, new["params"])
        return (new | {"params": optax.apply_updates(new["params"], updates)}, opt_state, key), loss


def mesh_of(way, **sizes):
    kind = AxisType.Explicit if way in ("explicit", "shard_map") else AxisType.Auto
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def mapped(way, count, function):
    """Return `function(state, *batch, axis_name)` for whole arrays, run on so many devices.

    Under pmap the state and the results have a first axis of replicas.
    """
    mesh, named = mesh_of(way, data=count), functools.partial(function, axis_name="data")

    def arguments(state, *data):
        return jax.device_put(state, NamedSharding(mesh, P())), *jax.device_put(
            data, NamedSharding(mesh, P("data"))
        )

    if way == "pmap":
        run = jax.pmap(named, "data", devices=mesh.devices.tolist())
    elif way == "shard_map":
        run = jax.jit(
            lambda state, *data: jax.shard_map(
                named, mesh=mesh, in_specs=(P(), *[P("data")] * len(data)), out_specs=P()
            )(state, *data)
        )
    else:
        run = jax.jit(functools.partial(function, axis_name=None))

    def call(state, *data):
        if way == "pmap":
            return run(state, *(a.reshape(count, -1, *a.shape[1:]) for a in data))
        with jax.set_mesh(mesh):
            return run(*arguments(state, *data))

    return call


def replicated(way, count, state):
    return jax.tree.map(lambda a: jnp.stack([a] * count), state) if way == "pmap" else state


def replicas(way, tree):
    """Return each device's own copy of the arrays."""
    leaves = jax.tree.leaves(without_keys(tree))
    if way == "pmap":
        return list(zip(*map(np.asarray, leaves), strict=True))
    return list(
        zip(*([np.asarray(s.data) for s in a.addressable_shards] for a in leaves), strict=True)
    )


def trained(step, state, steps):
    """Return the state after so many batches, and their losses."""
    losses = []
    for number in range(steps):
        state, loss = step(state, *batch(number))
        losses.append(np.ravel(loss)[0])
    return state, np.array(losses)


def without_keys(tree):
    def data(a):
        is_key = isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(a) if is_key else a

    return jax.tree.map(data, tree)


def arrays(tree):
    return [np.asarray(a) for a in jax.tree.leaves(without_keys(tree))]


def assert_same_bits(first, second):
    first, second = arrays(first), arrays(second)
    assert first
    assert [(a.dtype, a.shape, a.tobytes()) for a in first] == [
        (a.dtype, a.shape, a.tobytes()) for a in second
    ]


def annotated_start(trainer, mesh):
    """Build the state under jit, where Flax's annotations say, as its guides do."""

    def specs(state):
        if trainer.api == "linen":
            return nn.get_partition_spec(state)
        return nnx.get_partition_spec(state)

    def start():
        state = trainer.start()
        graph, state = nnx.split(state) if trainer.api == "nnx" else (None, state)
        place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        state = place(state, specs(state))
        return state if graph is None else nnx.merge(graph, state)

    with jax.set_mesh(mesh):
        return jax.jit(start)()


def collectives(compiled):
    """Return the kind, the type and the shape of each array that a collective gives a device."""
    lines = re.findall(
        r"= (.*?) (all-[a-z-]+|reduce-scatter|collective-[a-z]+)\(", compiled.as_text()
    )
    return [
        (kind, dtype, tuple(int(size) for size in shape.split(",") if size))
        for results, kind in lines
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    ]


def held_bytes(state):
    """Return what one device holds of a state, and its whole size."""
    leaves = jax.tree.leaves(without_keys(state))
    return sum(a.addressable_shards[0].data.nbytes for a in leaves), sum(a.nbytes for a in leaves)


def loaded(folder, state):
    """Return a trainer's state from a checkpoint, in which any key is the extra."""
    found = ja.checkpoint.load(folder, *state[:2], extra=state[2:])
    return found.model, found.optimizer, *found.extra
