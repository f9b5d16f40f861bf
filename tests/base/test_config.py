import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from IPython.lib.pretty import pretty
from support import refused

import jaxanalog as ja
from jaxanalog.devices import ConstantStep, Ideal, LinearStep, PiecewiseStep, SoftBounds


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (ja.IO, {"out_noise": -0.1}, r"out_noise is -0.1; use a finite number >= 0"),
        (ja.IO, {"in_noise": float("nan")}, "in_noise is nan"),
        (ja.IO, {"out_noise": "0.1"}, "out_noise is '0.1'"),
        (ja.IO, {"out_noise": True}, "out_noise is True"),
        (ja.IO, {"out_noise": np.ones((9, 9))}, r"an array of shape \(9, 9\)"),
        (ja.IO, {"dac_bits": 0, "dac_bound": 1}, "dac_bits is 0; use a whole number from 2"),
        (ja.IO, {"adc_bits": 7.5, "adc_bound": 1}, "adc_bits is 7.5"),
        (ja.IO, {"adc_bits": 8}, "adc_bits is 8, which needs a finite adc_bound"),
        (ja.IO, {"dac_steps": 8, "dac_bound": np.inf}, "needs a finite dac_bound"),
        (ja.IO, {"adc_bits": 8, "adc_steps": 4, "adc_bound": 1}, "set one of them to None"),
        (ja.IO, {"adc_bound": 0}, "adc_bound is 0"),
        (ja.IO, {"dac_rounding": "stochastic"}, "needs dac_bits or dac_steps"),
        (ja.IO, {"bound_management": "iterative"}, "needs a finite adc_bound"),
        (ja.IO, {"max_rereads": 2}, "needs bound_management"),
        (ja.IO, {"input_scaling": "absmax"}, "did you mean 'abs_max'"),
        (ja.IO, {"adc_bit": 8}, "did you mean 'adc_bits'"),
        (ja.TileConfig, {"max_inputs": 0}, "max_inputs is 0"),
        (ja.TileConfig, {"forward": None}, r"use ja.IO\("),
        (ja.TileConfig, {"analog_bias": "no"}, "use True or False"),
        (ConstantStep, {"w_min": 1, "w_max": 1}, "w_min is 1.0; use a value below w_max"),
        (ConstantStep, {"w_min": 0.5}, "includes 0"),
        (ConstantStep, {"step": 0}, "step is 0"),
        (ConstantStep, {"cycle_noise": -1}, "cycle_noise is -1"),
        (ConstantStep, {"stuck_fraction": 2}, "<= 1"),
        (ConstantStep, {"stuck_range": 0.1}, "needs stuck_fraction"),
        (ConstantStep, {"subtract_symmetry_point": True}, "needs a step that depends"),
        (SoftBounds, {"symmetry_pairs": 9}, "needs subtract_symmetry_point"),
        (SoftBounds, {"lifetime_variation": 0.1}, "needs lifetime"),
        (SoftBounds, {"drift": 0.1}, "use ja.devices.Drift"),
        (Ideal, {"cycle_noise": 0.1}, "an ideal device has no pulses"),
        (Ideal, {"step_variation": 0.1}, "an ideal device has no pulses"),
        (LinearStep, {"slope_up": -1}, "needs allow_growing"),
        (PiecewiseStep, {"table_up": []}, "table_up is empty"),
        (PiecewiseStep, {"table_down": np.array([1, np.inf])}, r"table_down\[1\] is inf"),
        (PiecewiseStep, {"table_up": [1, 0, 1]}, "make that entry positive"),
        (ja.Pulses, {"scheme": "none", "error_weight": 2}, "needs a scheme with pulses"),
        (ja.Pulses, {"grow_length": True}, "needs length_management=False"),
        (ja.Pulses, {"rounding": "stochastic"}, "needs input_resolution"),
        (ja.Pulses, {"max_length": 0}, "max_length is 0"),
        (ja.Pulses, {"engine": "exakt"}, "did you mean 'exact'"),
        (ja.Pulses, {"update_management": False}, "set length_management=False too"),
    ],
)
def test_bad_settings_name_the_field_and_the_remedy(kind, fields, message):
    with refused(message):
        kind(**fields)


def test_a_traced_setting_is_refused():
    with refused("out_noise is a traced value"):
        jax.jit(lambda noise: ja.IO(out_noise=noise).out_noise)(0.1)


def test_replace_follows_dotted_paths_and_checks_once_at_the_end():
    tile = ja.presets.training_tile
    changed = tile.replace({"forward.adc_bits": None, "forward.adc_steps": 62}, max_inputs=64)
    assert (changed.forward.adc_steps, changed.max_inputs) == (62, 64)
    assert changed.backward == tile.backward
    assert tile.forward.adc_bits == 9
    with refused(r"^forward\.out_noise is -1"):
        tile.replace({"forward.out_noise": -1})
    with refused(r"^forward\.adc_bit is not a setting; did you mean 'adc_bits'"):
        tile.replace({"forward.adc_bit": 6})
    with refused(r"max_inputs\.x is not a setting"):
        tile.replace({"max_inputs.x": 6})


@pytest.mark.parametrize("name", ja.presets.__all__)
def test_configs_are_values(name):
    config = getattr(ja.presets, name)
    rebuilt = eval(repr(config), vars(ja) | vars(ja.devices) | vars(ja.cells) | vars(ja.memories))
    assert len({config, rebuilt, copy.deepcopy(config), pickle.loads(pickle.dumps(config))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(config, dataclasses.fields(config)[0].name, None)


def test_equal_settings_have_one_spelling():
    assert ja.IO(adc_bound=np.inf) == ja.IO()
    assert hash(ja.IO(out_noise=jax.numpy.float32(0.5))) == hash(ja.IO(out_noise=0.5))


def test_the_core_does_not_import_flax():
    code = "import sys, jaxanalog; assert 'flax' not in sys.modules; jaxanalog.nnx.AnalogLinear"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_long_configs_and_tiles_print_a_line_for_each_field():
    text = pretty(tile := ja.presets.training_tile)
    assert max(map(len, text.splitlines())) < 100
    assert eval(text, vars(ja)) == eval(repr(tile), vars(ja)) == tile
    state = ja.tile.init(None, np.ones((3, 2)), ja.TileConfig(max_inputs=2))
    assert repr(state) == "TileState(shape=(3, 2), config=TileConfig(max_inputs=2))"
