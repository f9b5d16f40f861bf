"""Operations on whole models are written once, and take the model of any front end."""

import dataclasses
import sys
from pathlib import Path

import chex
import jax
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import freeze
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja
from jaxanalog._src.frontends import front_end as adapters
from jaxanalog._src.read.crossbar import Crossbar, Placement

PCM, DAY = ja.presets.pcm_memory, 86_400
W, X = normal(0, 4, 3), normal(1, 5, 4)
DENSE = ja.linen.AnalogDense(3)


def module():
    layer = ja.nnx.AnalogLinear(4, 3, rngs=nnx.Rngs(0))
    layer.eval()
    return layer


def tile():
    return ja.tile.init(None, W)


NNX = ja.nnx.program, ja.nnx.drift
LINEN = (
    lambda variables, memory, key: ja.linen.program(DENSE, variables, memory, key=key),
    lambda variables, **options: ja.linen.drift(DENSE, variables, **options),
)
TILE = (
    lambda state, memory, key: ja.tile.program(key, state, memory),
    lambda state, seconds, key, memory=None: ja.tile.drift(key, state, seconds, memory),
)
MODELS = {
    "module": (module, *NNX),
    "dict of modules": (lambda: {"a": module(), "b": [module()]}, *NNX),
    "variables": (lambda: DENSE.init(KEY, X), *LINEN),
    "frozen variables": (lambda: freeze(DENSE.init(KEY, X)), *LINEN),
    "tile": (tile, *TILE),
    "list of tiles": (lambda: [tile(), tile()], *TILE),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    chex.assert_trees_all_equal(jax.tree.leaves(found), jax.tree.leaves(expected))


@pytest.mark.parametrize("kind", MODELS)
def test_program_and_drift_give_the_bits_of_each_frameworks_own(kind):
    make, program, drift = MODELS[kind]
    model, later = make(), {"seconds": DAY, "key": keys(1)[0]}
    programmed = ja.inference.program(model, PCM, key=KEY)
    assert_same(programmed, program(model, PCM, key=KEY))
    assert_same(ja.inference.drift(programmed, **later), drift(programmed, **later))
    assert_same(ja.inference.drift(model, memory=PCM, **later), drift(model, memory=PCM, **later))
    assert_same(model, make())


def test_every_front_end_programs_the_same_weights_into_the_same_conductances():
    def conductances(kind):
        model = ja.models.set_weights(MODELS[kind][0](), {"": (W, None)})
        return ja.inference.conductances(
            ja.inference.drift(model, seconds=DAY, key=KEY, memory=PCM)
        )

    chex.assert_trees_all_equal(*map(conductances, ("module", "variables", "tile")))


def test_an_analog_matrix_is_programmed_as_the_container_of_its_tile():
    matrix = ja.inference.drift(ja.AnalogMatrix(W.T), seconds=DAY, key=KEY, memory=PCM)
    same = ja.tile.drift(KEY, {"tiles": tile()}, DAY, PCM)["tiles"]
    assert_close(matrix @ X[0], ja.tile.forward(None, same, X[0]))
    assert ja.diagnose(matrix, X[0], key=KEY).layers["tiles"].clipped_inputs == 0


def test_what_cannot_be_programmed_is_refused():
    training = ja.nnx.AnalogLinear(4, 3, rngs=nnx.Rngs(0))
    for model, message in [
        (training, "is in training mode; call model.eval"),
        (nnx.Linear(4, 3, rngs=nnx.Rngs(0)), "with no analog layer"),
        (nn.Dense(3).init(KEY, X), "variables has no analog kernel"),
        (DENSE, "in Linen the variables"),
        (W, "use an NNX module, a TileState"),
    ]:
        with refused(message):
            ja.inference.program(model, PCM, key=KEY)
        with refused(message):
            ja.inference.drift(model, seconds=DAY, key=KEY, memory=PCM)
    with refused("is not programmed; call program first"):
        ja.inference.drift(tile(), seconds=DAY, key=KEY)
    with refused("use an NNX module"):
        ja.nnx.program(tile(), PCM, key=KEY)
    with refused("apply is None, but the model cannot be called"):
        ja.inference.calibrate([module()], X)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bare:
    crossbar: Crossbar


class BareFrontEnd(adapters.FrontEnd):
    def crossbars(self, model, *, required=True):
        return {"": model.crossbar}

    def with_crossbars(self, model, changed):
        return Bare(changed.get("", model.crossbar))


def test_a_new_front_end_needs_two_methods(monkeypatch):
    monkeypatch.setattr(adapters, "_BY_NODE_TYPE", dict(adapters._BY_NODE_TYPE))
    adapters.register(Bare, BareFrontEnd())

    def deployed(model):
        model = ja.models.remap(ja.inference.configure(model, {"max_inputs": 2}), 0.5)
        model = ja.inference.drift(model, seconds=DAY, key=KEY, memory=PCM)
        model = ja.models.map_layers(lambda _, layer: layer.replace(kernel=-W), model)
        return ja.inference.conductances(model), ja.models.get_weights(model, programmed=True)

    bare = Bare(Crossbar(jax.numpy.asarray(W), None, Placement(ja.TileConfig(), W.shape)))
    chex.assert_trees_all_equal(deployed(bare), deployed(tile()))


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_a_dense_forward_pass_crosses_one_file_of_its_front_end(framework):
    config = ja.presets.inference_tile.replace(weight_noise=ja.WeightNoise(additive=0.1))
    layer = ja.nnx.AnalogLinear(4, 3, tile=config, rngs=nnx.Rngs(0))
    layer.eval()
    dense = ja.linen.AnalogDense(3, tile=config)
    variables, files = jax.eval_shape(dense.init, KEY, X), set()

    def call(layer, variables):
        sys.setprofile(lambda frame, event, _: files.add(frame.f_globals.get("__file__", "")))
        try:
            layer(X) if framework == "nnx" else dense.apply(variables, X, rngs={"noise": KEY})
        finally:
            sys.setprofile(None)

    jax.eval_shape(call, layer, variables)
    crossed = {Path(file).name for file in files if "/_src/frontends/" in file}
    assert crossed == {"nnx_linear.py" if framework == "nnx" else "linen_dense.py"}
