"""Errors name a cause that is hard to see, and give aihwkit's names their counterparts."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from support import KEY, refused

import jaxanalog as ja
from jaxanalog._src.base.aihwkit_names import COUNTERPARTS
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.cli import config_file
from jaxanalog._src.cli.main import main
from jaxanalog._src.storage.aihwkit.defaults import DEFAULTS
from jaxanalog._src.write.optim.algorithms.by_name import RULES


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('training.epochs = "5"', "training.epochs is '5', which is text; write it without the q"),
        ('device.step = "1e-3"', "device.step is '1e-3', which is text"),
        ('tile.forward.adc_bound = ".5"', "adc_bound is '.5', which is text"),
        ('data.augment = "True"', "data.augment is 'True', which is text"),
        ('model.hidden = "[8, 4]"', r"model.hidden is '\[8, 4\]', which is text"),
        ("seed = 1\ntraining.epochs\xa0= 5", r"line 2.* a no-break space \(U\+00A0\), so remove"),
        ("seed = 1\u202f000", "a narrow no-break space"),
        ("tile.preset = \u201cideal\u201d", "a left double quotation mark"),
        ("tile.preset = 'ideal\xa0'", "with a no-break space"),
        ("'seed\u200b' = 1", "its name has a zero width space"),
        ("seed = 1\n\0\0", r"it has a NUL \(U\+0000\)"),
        ('data.folder = "a\\u0000b"', "data.folder is .*, with a NUL"),
    ],
)
def test_config_files(text, message):
    Path("run.toml").write_text(text, "utf-8")
    with refused(message):
        config_file.load(Path("run.toml"))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--set=training.epochs=1\xa0000", "with a no-break space"),
        ("--set=data.folder=my\xa0data", "with a no-break space"),
        ("my\xa0run.toml", "its name has a no-break space"),
        ("--output=caf\udce9", "--output is .*, (whose name is not in|which needs) .*the locale's"),
        ("--set=data.folder=caf\udce9", "data.folder is .* the locale's encoding"),
        ("--set=data.folder=\ud800", "data.folder is .* the locale's encoding"),
    ],
)
def test_arguments(argument, message, capsys):
    assert main(["run", "--devices=1", argument]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not any(Path().iterdir())


def test_a_flag_with_a_no_break_space(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--seed\xa03"])
    assert "has a no-break space" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        ja.costs.load,
        ja.SweepTable({}, np.ones((1, 2)), 0.95).to_csv,
        lambda path: ja.checkpoint.save(path, {"w": np.ones(1)}),
    ],
)
def test_paths(call):
    with refused("with a NUL"):
        call("a\0b")
    with refused("the locale's encoding"):
        call("\ud800")


def configured(setting):
    return lambda: config_file.load(None, [setting])


def swept(path):
    tile = ja.tile.init(None, np.eye(2))
    memory = ja.presets.pcm_memory
    return lambda: ja.sweep(lambda chip, key: 0.0, tile, memory, key=KEY, over={path: [1]})


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: ja.IO(out_res=1 / 254), "out_res, use adc_bits or adc_steps"),
        (lambda: ja.IO(out_scale=2), "out_scale, use out_gain"),
        (lambda: ja.TileConfig(out_res=1), "out_res, ja.IO has adc_bits or adc_steps"),
        (lambda: ja.devices.SoftBounds(dw_min=0.1), "dw_min, use step$"),
        (lambda: ja.devices.LinearStep(gamma_up=1), "use slope_up$"),
        (lambda: ja.devices.ExponentialStep(gamma_up=1), "use steepness_up$"),
        (lambda: ja.optim.ttv2(0.1, ja.presets.ecram, key=KEY, fast_lr=1), "use fast_rate"),
        (lambda: ja.TileConfig().replace({"forward.w_noise": 1}), "use read_noise$"),
        (lambda: ja.TileConfig().replace({"mapping.digital_bias": 1}), "analog_bias, its opposite"),
        (lambda: ja.TileConfig().replace({"modifier.pdrop": 1}), "ja.WeightNoise has drop"),
        (configured("device.dw_min=0.1"), "dw_min, use step$"),
        (configured("tile.forward.out_res=0.1"), "use adc_bits or adc_steps"),
        (configured("tile.forward.out_scale=2"), "use out_gain"),
        (configured("tile.mapping.max_input_size=9"), "use max_inputs$"),
        (configured("update.desired_bl=9"), "ja.Pulses has max_length"),
        (configured("device.kind=ExpStepDevice"), "use ExponentialStep"),
        (configured("device.kind=DynamicTransferCompound"), "ja.optim has agad"),
        (swept("forward.inp_res"), "use dac_bits or dac_steps"),
        (swept("memory.t_0"), "use onset"),
    ],
)
def test_aihwkits_names_get_their_counterparts(call, hint):
    with refused(f"for aihwkit's .*{hint}"):
        call()


def test_the_counterparts_exist_and_cover_aihwkits_fields():
    def kinds(base):
        return [kind for sub in base.__subclasses__() for kind in (sub, *kinds(sub))]

    ours = {field.name for kind in kinds(Config) for field in dataclasses.fields(kind)}
    ours |= {*RULES, *ja.devices.__all__, *ja.cells.__all__, *ja.memories.__all__, "low", "high"}
    hints = [pair for names in COUNTERPARTS.values() for pair in names.items()]
    named = {name for _, text in hints for name in re.split(r" or |\.", text.split(",")[0])}
    assert named <= ours
    theirs = {name for fields in DEFAULTS.values() for name in fields}
    without_counterpart = {
        *("alpha", "calibration_info", "coeff_g_max_reference", "construction_seed", "d_sparsity"),
        *("enable", "invertibility_test", "no_self_transfer", "perfect_bias", "type"),
        *("prog_coeff_g_max_reference", "weight_scaling_lr_compensation"),
    }
    left = {name for name in theirs - ours - dict(hints).keys() if not name.startswith("pcm_")}
    assert left == without_counterpart
