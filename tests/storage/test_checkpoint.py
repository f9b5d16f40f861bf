"""What a checkpoint gives back, on the same hardware and on other."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import trainers
import zoo
from custom_device import Wearing
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import KEY, assert_close, normal, refused
from trainers import DEVICE, Trainer, assert_same_bits, batch

import jaxanalog as ja
from jaxanalog._src.storage.checkpoint import hardware_record
from jaxanalog.checkpoint import load, save

OTHER = jax.random.key(1)
APIS = ["nnx", "linen"]
SCALED = ja.TileConfig(
    out_scale="column",
    weight_scaling=ja.WeightScaling(),
    input_range=ja.InputRange(initial=100.0, learned=False),
    max_inputs=4,
)
X = normal(0, 5, 8)


class Net:
    """One layer in either API. With no tile it is digital."""

    def __init__(self, api, tile=None, key=KEY):
        self.api = api
        if api == "nnx":
            self.state = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(key), **zoo.BIASED))
            if tile:
                self.state = ja.nnx.convert(self.state, tile, rngs=nnx.Rngs(key))
            self.state.eval()
        else:
            self.module = nn.Sequential([nn.Dense(8, **zoo.BIASED)])
            self.state = self.module.init(key, X)
            if tile:
                self.module, self.state = ja.linen.convert(
                    self.module, tile, self.state, X, key=key
                )

    def __call__(self, state=None):
        state = self.state if state is None else state
        if self.api == "nnx":
            return nnx.clone(state)(X)
        return self.module.apply(state, X, rngs={"noise": KEY})

    def learned(self):
        """Change every array, as training would."""
        self.state = jax.tree.map(lambda a: a * 1.5 if a.dtype == "f" else a, self.state)
        return self

    def drifted(self, memory=ja.presets.pcm_memory):
        functions = (ja.nnx.drift,) if self.api == "nnx" else (ja.linen.drift, self.module)
        self.state = functions[0](*functions[1:], self.state, seconds=1e5, key=KEY, memory=memory)
        return self


@pytest.mark.parametrize(
    ("api", "method"), [("nnx", "agad"), ("linen", "mixed_precision"), ("nnx", "hardware_aware")]
)
def test_training_goes_on_to_the_bit(api, method, tmp_path):
    """`reloads.py` does this for every method, and loads in a new process."""
    trainer = Trainer(api, method)
    step, states = jax.jit(trainer.step), [trainer.start()]
    for number in range(4):
        states.append(step(states[-1], *batch(number))[0])
    save(tmp_path, *states[2][:2], extra=states[2][2:])
    start = Trainer(api, method, tx=trainers.optimizer(method, key=OTHER)).start(OTHER)
    state = trainers.loaded(tmp_path, (start[0], trainer.start()[1], *start[2:]))
    assert_same_bits(trainers.loaded(tmp_path, start), states[2])
    assert_same_bits(trainers.loaded(tmp_path, jax.eval_shape(trainer.start)), states[2])
    for number in (2, 3):
        state = step(state, *batch(number))[0]
    assert_same_bits(state, states[4])
    assert step._cache_size() == 1


@pytest.mark.parametrize("api", APIS)
def test_orbax_saves_the_states_as_they_are(api, tmp_path):
    def start(key):
        state = Trainer(api, "ttv2", tx=trainers.optimizer("ttv2", key=key)).start(key)
        return nnx.state(state) if api == "nnx" else state[:2]

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", start(KEY))
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "plain", start(OTHER)), start(KEY))


def test_any_leaf_and_any_name_comes_back(tmp_path):
    def tree(n):
        names = {
            name: jnp.full(2, n + i) for i, name in enumerate(["a.b", "a-2e-b", "..", "é\n", ""])
        }
        plain = [n, n + 0.5, n > 1, f"text {n}", np.float64(n), np.arange(n, n + 3), None]
        keys = [jax.random.key(n, impl="rbg"), jax.random.PRNGKey(n), nnx.Rngs(n)]
        return {
            "a": {"b": jnp.bfloat16(n)},
            "none": jnp.zeros((0, 3)),
            "plain": plain,
            "keys": keys,
        } | names

    path = save(tmp_path, tree(2), metadata={"loss": jnp.float32(0.5), "note": "Größe"})
    loaded = load(path, tree(1))
    assert (loaded.step, loaded.metadata) == (0, {"loss": 0.5, "note": "Größe"})
    assert_same_bits(loaded.model, tree(2))
    assert [type(a) for a in jax.tree.leaves(loaded.model)] == [
        type(a) for a in jax.tree.leaves(tree(2))
    ]


def test_shared_variables_stay_shared_and_the_target_is_left_alone(tmp_path):
    def tied(seed):
        layers = [ja.nnx.AnalogLinear(8, 8, tile=SCALED, rngs=nnx.Rngs(seed + i)) for i in (0, 5)]
        layers[1].kernel = layers[0].kernel
        layers[1].out_scale[...] *= 2
        return layers

    save(tmp_path, tied(0))
    target = tied(1)
    first, second = load(tmp_path, target).model
    assert first.kernel is second.kernel
    assert_same_bits([first, second], tied(0))
    assert_same_bits(target, tied(1))
    digital = [nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(2)]
    digital[1].kernel = digital[0].kernel
    with refused("out_scale of model/1 would move into a weight that another layer shares"):
        load(tmp_path, digital)


@pytest.mark.parametrize("api", APIS)
def test_other_tiles_need_a_choice(api, tmp_path):
    tile = SCALED.replace({"forward.adc_bound": 12, "forward.out_noise": 0.1})
    saved, target = Net(api, tile).learned(), Net(api, ja.TileConfig(), OTHER)
    save(tmp_path, saved.state)
    with refused(r"tile.forward.adc_bound 12.0 in the checkpoint and None here, and 5 more.*'own'"):
        load(tmp_path, target.state)
    assert_same_bits(target(load(tmp_path, target.state, hardware="saved").model), saved())
    ideal = ja.inference.configure(saved.state, {"bypass": True})
    assert_close(target(load(tmp_path, target.state, hardware="own").model), saved(ideal))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "changes", [{"forward.in_asymmetry": 1e-9}, {"max_inputs": 8}, {"analog_bias": True}]
)
def test_own_tiles_keep_what_was_learned(api, changes, tmp_path):
    for name, tiles in enumerate(
        [(SCALED, SCALED.replace(changes)), (SCALED.replace(changes), SCALED)]
    ):
        saved, target = Net(api, tiles[0]).learned(), Net(api, tiles[1], OTHER)
        model = load(save(tmp_path, saved.state, step=name), target.state, hardware="own").model
        assert_close(target(model), saved(), 1e-4)
        (layer,) = (
            ja.summary(model).layers.values()
            if api == "nnx"
            else ja.summary(target.module, model).layers.values()
        )
        assert layer.tile == tiles[1]
        assert any((a == 150).all() for a in trainers.arrays(model))


@pytest.mark.parametrize("api", APIS)
def test_digital_and_analog_checkpoints_load_into_each_other(api, tmp_path):
    digital, analog = Net(api), Net(api, SCALED.replace(analog_bias=True), OTHER).learned()
    assert_close(analog(load(save(tmp_path, digital.state), analog.state).model), digital())
    assert_close(digital(load(save(tmp_path, analog.state), digital.state).model), analog())
    with refused("hardware is 'saved', but .* is analog in the checkpoint and digital here"):
        load(tmp_path, digital.state, hardware="saved")


def test_a_layer_that_only_one_side_has_on_tiles_needs_a_choice(tmp_path):
    def model(rules):
        layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(len(rules) + i)) for i in (0, 5)]
        return ja.nnx.convert(nnx.Sequential(*layers), ja.TileConfig(), rules=rules)

    save(tmp_path, model([("layers/1", None)]))
    with refused("model/layers/1 is digital in the checkpoint and analog here"):
        load(tmp_path, model([]))
    assert_same_bits(load(tmp_path, model([]), hardware="own").model, model([("layers/1", None)]))


def test_adams_moments_carry_over_to_hardware_aware_training(tmp_path):
    params, analog = Net("linen").state["params"], Net("linen", SCALED).state
    moments = jax.tree.map(jnp.ones_like, optax.adam(1.0).init(params))
    save(tmp_path, params, moments)
    adam, _ = load(tmp_path, analog, ja.optim.hardware_aware(optax.adam(1.0))).optimizer.inner
    mu = adam.mu["layers_0"]
    assert (adam.count, mu["kernel"][...].min(), mu["out_scale"].max()) == (1, 1, 0)


@pytest.mark.parametrize("api", APIS)
def test_a_drifted_chip_comes_back_as_it_was(api, tmp_path):
    tile = ja.presets.inference_tile
    chip, target = Net(api, tile).drifted(), Net(api, tile, OTHER)
    save(tmp_path, chip.state)
    with refused("memory 'PCM' in the checkpoint and None here"):
        load(tmp_path, target.state)
    for model in (target.state, jax.eval_shape(lambda state: state, target.state)):
        model = load(tmp_path, model, hardware="saved").model
        assert_same_bits((model, target(model)), (chip.state, chip()))
    weights = load(tmp_path, target.state, hardware="own").model
    assert_same_bits(weights, Net(api, tile).state)
    assert_same_bits(load(tmp_path, target.drifted().state).model, chip.state)
    for other, choice in [(Net(api, tile), "own"), (Net(api), None)]:
        with refused("is programmed, and the saved weights void that"):
            load(save(tmp_path, other.state), target.state, hardware=choice)


def test_overrides_are_hardware(tmp_path):
    def model(noise):
        own = Net("nnx", ja.presets.training_tile).state
        return ja.inference.override(own, {"forward.out_noise": noise})

    save(tmp_path, model(0.25))
    with refused("overrides.forward.out_noise 0.25 in the checkpoint and 0.5 here"):
        load(tmp_path, model(0.5))
    assert_same_bits(load(tmp_path, model(0.5), hardware="own").model, model(0.5))
    assert_same_bits(load(tmp_path, model(0.5), hardware="saved").model, model(0.25))
    assert_same_bits(load(tmp_path, nnx.eval_shape(lambda m: m, model(0.5))).model, model(0.25))


@pytest.mark.parametrize("api", APIS)
def test_saved_hardware_trains_as_it_would_have(api, tmp_path):
    tile = ja.TileConfig(weight_scaling=ja.WeightScaling())
    saved = Trainer(api, "sgd", tile, trainers.optimizer("sgd", count_pulses=True))
    own = Trainer(api, "sgd", ja.TileConfig(), trainers.optimizer("ttv2", ja.presets.ecram))
    state, (model, optimizer, *key) = saved.start(), own.start()
    save(tmp_path, *state[:2])
    if api == "linen":
        with refused("pass the optax transformation itself"):
            load(tmp_path, model, optimizer, hardware="saved")
    loaded = load(tmp_path, model, optimizer if api == "nnx" else own.tx, hardware="saved")
    after = jax.jit(own.step)((loaded.model, loaded.optimizer, *key), *batch(0))
    assert_same_bits(after, jax.jit(saved.step)(state, *batch(0)))
    assert load(save(tmp_path, *after[0][:2]), *state[:2]).step == 1


def test_other_devices_need_a_choice(tmp_path):
    def start(method, device=DEVICE, key=OTHER, **settings):
        return Trainer("nnx", method, tx=trainers.optimizer(method, device, key, **settings)).start(
            key
        )

    saved, other = start("ttv2", key=KEY), start("ttv2", DEVICE.replace(step=0.02))
    save(tmp_path, *saved)
    with refused("optimizer/opt_state has algorithm.device.step 0.01 in the checkpoint and 0.02"):
        load(tmp_path, *other)
    loaded = load(tmp_path, *other, hardware="own")
    assert_same_bits(
        (loaded.model, loaded.optimizer.opt_state.hidden), (saved[0], other[1].opt_state.hidden)
    )
    retuned = load(tmp_path, *start("ttv2", fast_rate=0.5), hardware="own").optimizer
    assert retuned.opt_state.rule.fast_rate == 0.5
    assert_same_bits(retuned, saved[1])
    with refused("mixed_precision on one side only"):
        load(tmp_path, *start("mixed_precision"), hardware="saved")


def test_a_users_own_device_is_never_imported(tmp_path):
    def tile(device):
        return ja.tile.init(KEY, X / 9, device=device)

    save(tmp_path, saved := tile(Wearing(endurance=5)))
    assert load(tmp_path, tile(Wearing()), hardware="saved").model.device == saved.device
    with refused("algorithm.device 'custom_device:Wearing' in the checkpoint and 'SoftBounds'"):
        load(tmp_path, tile(DEVICE))
    with refused("never imports code; pass custom={'custom_device:Wearing': Wearing}"):
        load(tmp_path, tile(DEVICE), hardware="saved")
    custom = {"custom_device:Wearing": Wearing}
    for device in (DEVICE, None):
        assert_same_bits(load(tmp_path, tile(device), hardware="saved", custom=custom).model, saved)
        assert_same_bits(load(tmp_path, tile(device), hardware="own").model.weights, saved.weights)


def test_wrapped_optimizers_and_averaged_parameters(tmp_path):
    def parts(tile):
        model, tx = Net("nnx", tile).state, ja.optim.hardware_aware(optax.adam(0.1))
        return model, nnx.Optimizer(model, optax.MultiSteps(tx, 2), wrt=nnx.Param)

    model, optimizer = parts(SCALED)
    save(tmp_path, model, optimizer, extra=(average := nnx.state(model, nnx.Param)))
    loaded = load(tmp_path, *parts(ja.TileConfig()), extra=average, hardware="saved")
    assert_same_bits((loaded.optimizer, loaded.extra), (optimizer, average))


def test_every_preset_survives_json():
    reader = hardware_record.SavedHardware({"tiles": [], "devices": {}}, {})
    for setup in map(ja.aihwkit.preset, ja.aihwkit.preset_names()):
        configs = {"tile": setup.tile, "memory": setup.memory}
        configs |= {} if setup.memory else {"algorithm": setup._rule}
        assert reader.built(json.loads(json.dumps(hardware_record.dump(configs)))) == configs


def test_a_train_state(tmp_path):
    class State(TrainState):
        analog: dict

    def start(tile, key):
        variables = Net("linen", tile, key).state
        tx = ja.optim.hardware_aware(optax.adam(0.1))
        return State.create(apply_fn=None, tx=tx, **{"analog": {}} | variables)

    saved = start(SCALED, KEY)
    saved = saved.apply_gradients(grads=saved.params)
    save(tmp_path, saved)
    assert_same_bits(load(tmp_path, start(SCALED, OTHER)).model, saved)
    loaded = load(tmp_path, start(ja.TileConfig(), OTHER), hardware="saved").model
    assert_same_bits(
        loaded.apply_gradients(grads=loaded.params), saved.apply_gradients(grads=saved.params)
    )
    with refused("collection 'analog'; pass the variables"):
        load(tmp_path, start(ja.TileConfig(), OTHER).params, hardware="saved")


def test_strict_loading_and_the_keys_of_the_other_kind(tmp_path):
    def model(seed, head):
        rngs = nnx.Rngs(seed)
        layers = {
            name: ja.nnx.AnalogLinear(2, 2, tile=ja.TileConfig(), rngs=rngs)
            for name in ("body", head)
        }
        return nnx.Dict(layers)

    save(tmp_path, model(0, "old"))
    with refused("lacks model/new/bias, model/new/kernel, and has the unexpected model/old/bias"):
        load(tmp_path, model(1, "new"))
    loaded = load(tmp_path, model(1, "new"), strict=False)
    assert loaded.missing == ["model/new/bias", "model/new/kernel"]
    assert loaded.unexpected == ["model/old/bias", "model/old/kernel"]
    assert_same_bits(
        (loaded.model.body, loaded.model.new), (model(0, "old").body, model(1, "new").new)
    )
    with refused("model/new/bias is abstract, and gets no value"):
        load(tmp_path, nnx.eval_shape(lambda: model(1, "new")), strict=False)
    with refused("lacks optimizer/opt_state/0/count.*leave out optimizer"):
        load(tmp_path, model(1, "old"), optax.adam(1.0))


def test_a_checkpoint_opens_on_another_number_of_devices(tmp_path):
    trainer = Trainer("nnx", "ttv2", ja.TileConfig(max_outputs=1), names=((None, "model"),))
    eight, two = (
        trainers.annotated_start(trainer, trainers.mesh_of("auto", model=n)) for n in (8, 2)
    )
    eight = jax.tree.map(lambda a: a + 1, eight)
    save(tmp_path, *eight)
    on_one = Trainer("nnx", "ttv2", ja.TileConfig(max_outputs=1)).start()
    for target in (two, on_one):
        state = trainers.loaded(tmp_path, target)
        assert_same_bits(state, eight)
        assert [a.sharding for a in jax.tree.leaves(state)] == [
            a.sharding for a in jax.tree.leaves(target)
        ]
    whole = NamedSharding(trainers.mesh_of("explicit", data=4), P())
    state = trainers.loaded(tmp_path, jax.device_put(on_one, whole))
    assert {a.sharding for a in jax.tree.leaves(state)} == {whole}
