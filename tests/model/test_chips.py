"""A programmed model whose weights change, and the drift compensation's gain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja

YEAR, EYE = 365 * 86_400, np.eye(32, dtype="f")
PCM = ja.presets.pcm_memory
QUIET = PCM.replace(read_noise_scale=0, compensation=None)
OLD, NEW = normal(0, 2, 32, 32) / 8
STALE = "has new weights since it was programmed.*ja.models.set_weights"


def layer(w):
    made = ja.nnx.AnalogLinear(32, 32, use_bias=False, rngs=nnx.Rngs(0))
    made.kernel[...] = jnp.asarray(w)
    made.eval()
    return made


def nnx_chip(w, seconds=YEAR):
    chip = ja.nnx.program(layer(w), QUIET, key=KEY)
    return chip if seconds is None else ja.nnx.drift(chip, seconds=seconds, key=KEY)


@pytest.mark.parametrize("seconds", [None, YEAR])
def test_weights_that_are_set_go_into_the_same_devices_at_the_same_age(seconds):
    chip, right = nnx_chip(OLD, seconds), nnx_chip(NEW, seconds)(EYE)
    assert np.std(right - NEW) > 0.02 * NEW.std()
    assert_close(ja.models.set_weights(chip, {"": (NEW, None)})(EYE), right)
    assert_close(ja.models.map_tiles(lambda _, tile: tile.replace(weights=NEW), chip)(EYE), right)
    assert_close(ja.nnx.from_torch(chip, {"weight": NEW.T})(EYE), right)


def test_the_same_holds_in_linen_and_on_a_tile():
    dense = ja.linen.AnalogDense(32, use_bias=False)

    def loaded(variables, w):
        return ja.linen.with_weights(variables, {"params": {"kernel": w}})

    def aged(w):
        variables = loaded(dense.init(KEY, EYE), w)
        return ja.linen.drift(dense, variables, seconds=YEAR, key=KEY, memory=QUIET)

    assert_close(dense.apply(loaded(aged(OLD), NEW), EYE), dense.apply(aged(NEW), EYE))
    with refused("the target is programmed, and the stored variables are not"):
        serialization.from_bytes(aged(OLD), serialization.to_bytes(dense.init(KEY, EYE)))

    old, new = (ja.tile.drift(KEY, ja.tile.init(None, w), YEAR, QUIET) for w in (OLD, NEW))
    assert_close(*(ja.tile.forward(None, s, EYE) for s in (old.with_weights(NEW), new)))


def set_one(chip):
    chip.kernel[0, 0] = 0


def load_a_twin(chip):
    nnx.update(chip, nnx.state(nnx.Linear(32, 32, use_bias=False, rngs=nnx.Rngs(5))))


@pytest.mark.parametrize("change", [set_one, load_a_twin])
def test_weights_that_are_changed_in_place_are_refused_until_they_are_programmed(change):
    change(chip := nnx_chip(OLD))
    for read in (lambda chip: chip(EYE), nnx.jit(lambda chip: chip(EYE))):
        with refused(STALE):
            read(chip)
    again = ja.nnx.program(chip, QUIET, key=KEY)
    assert_close(nnx.jit(lambda chip: chip(EYE))(again), nnx_chip(chip.kernel[...], None)(EYE))


def test_loading_the_same_weights_or_a_whole_chip_is_no_change():
    chip, read = nnx_chip(OLD), nnx.jit(lambda chip: chip(EYE))
    before = chip(EYE)
    nnx.update(chip, nnx.state(layer(OLD)))
    assert_close(read(chip), before)
    for target in (nnx_chip(NEW), layer(NEW)):
        nnx.update(target, nnx.state(chip))
        assert_close(read(target), before)


def test_other_weights_in_a_pytree_are_refused_or_under_jit_give_nan():
    chip = ja.tile.program(KEY, ja.tile.init(None, OLD), PCM)
    chip = jax.tree.map(lambda a: jnp.asarray(NEW) if a is chip.weights else a, chip)
    for read in (ja.tile.forward, ja.tile.backward):
        with refused(STALE):
            read(None, chip, EYE)
        assert np.isnan(jax.jit(read)(None, chip, EYE)).all()


@pytest.mark.parametrize("seconds", [None, YEAR])
def test_measured_devices_take_no_new_weights(seconds):
    chip = nnx_chip(OLD, seconds)
    chip = ja.inference.with_conductances(chip, ja.inference.conductances(chip))
    with refused("holds conductances that were measured or loaded.*ja.models.reset"):
        ja.models.set_weights(chip, {"": (NEW, None)})
    assert_close(ja.models.reset(chip)(EYE), OLD)


def gain(io, memory):
    w = normal(1, 128, 64) / 16
    chip = ja.tile.drift(KEY, ja.tile.init(None, w, ja.TileConfig(forward=io)), YEAR, memory)
    ((now, _),) = ja.models.get_weights(chip, programmed=True).values()
    return np.vdot(now, w) / np.vdot(w, w)


@pytest.mark.parametrize("io", [ja.presets.training_tile.forward, ja.IO(adc_bits=5, adc_bound=2)])
def test_the_compensation_restores_the_scale_whatever_the_periphery(io):
    for method in ("global", "per_column", "exact_reference"):
        assert gain(io, PCM.replace(compensation=method)) == pytest.approx(1, abs=0.05)
    assert abs(gain(io, PCM.replace(compensation_reads="single")) - 1) > 0.2


def test_translations_keep_aihwkits_single_reads():
    single = PCM.replace(compensation_reads="single")
    assert ja.aihwkit.preset("StandardHWATrainingPreset").memory == single


def test_the_compensation_reads_through_a_periphery_that_distorts():
    """A saturating output shrinks less than its weights do, and so needs a smaller gain."""
    tile, x = ja.TileConfig(forward=ja.IO(out_nonlinearity=1.0)), jnp.eye(4)
    halving = ja.memories.CustomMemory(
        drift=lambda key, written, seconds: written.conductance / 2, compensation="global"
    )
    state = ja.tile.drift(KEY, ja.tile.init(None, jnp.ones((4, 3)), tile), 1.0, halving)
    assert_close(ja.tile.forward(None, state, x), np.full((4, 3), 0.5))


@pytest.mark.parametrize("field", ["out_nonlinearity", "in_asymmetry", "ir_drop"])
def test_calibrated_adc_ranges_refuse_any_effect_that_changes_their_inputs(field):
    io = ja.IO(adc_bits=6, adc_bound=10.0, **{field: 0.5})
    state = ja.tile.init(None, jnp.ones((4, 3)), ja.TileConfig(forward=io, adc_range="column"))
    state = ja.inference.calibrate(state, jnp.ones((2, 4)))
    with refused("adc_range of the layer was calibrated for other"):
        ja.inference.configure(state, {f"forward.{field}": None})
    assert_close(ja.inference.configure(state, {"forward.adc_bits": 8}).weights, state.weights)


def test_a_programmed_nnx_model_serialises_as_plain_data():
    layer = ja.nnx.AnalogLinear(3, 2, rngs=nnx.Rngs(0))
    layer.eval()
    one, other = (ja.nnx.program(layer, ja.presets.pcm_memory, key=key) for key in keys(2))
    stored = serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(one)))
    nnx.update(other, serialization.msgpack_restore(stored))
    assert_close(other(jnp.eye(3)), one(jnp.eye(3)), 0)
