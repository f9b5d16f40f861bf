import csv
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from custom_device import Wearing
from flax import nnx
from support import refused

import jaxanalog as ja
from jaxanalog._src.cli import cluster, config_file, run_folder
from jaxanalog._src.cli.main import main
from jaxanalog._src.cli.network import Network, ResNet

CONFIGS = Path(__file__).parents[2] / "configs"
TINY = ["--set=model.hidden=[]", "--set=training.epochs=1", "--set=tile.preset=ideal"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "devices", lambda limit: jax.devices()[:1])


def runs():
    return sorted(Path("runs").glob("*"))


def test_the_demo_learns_and_reports(capsys):
    assert main(["run"]) == 0
    (folder,) = runs()
    *_, last = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    analog, digital = (float(last[f"{name}_test_accuracy"]) for name in ("analog", "digital"))
    assert analog > 0.9
    assert last["analog_train_loss"] != last["digital_train_loss"]
    printed = capsys.readouterr()
    assert f"analog {analog:.1%}, digital twin {digital:.1%}" in printed.out
    assert "100%|" in printed.err
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    resolved = config_file.load(folder / "config.toml")
    assert (resolved.tile, resolved.algorithm.device) == (
        ja.presets.training_tile,
        ja.presets.gokmen_vlasov,
    )


def test_a_seed_fixes_the_run_and_the_resolved_config_repeats_it():
    assert main(["run", *TINY, "--seed", "5"]) == 0
    assert main(["run", str(runs()[0] / "config.toml")]) == 0
    assert main(["run", *TINY, "--seed", "6"]) == 0
    first, repeated, other = ((folder / "metrics.csv").read_text() for folder in runs())
    assert first == repeated != other


def test_a_convolutional_network_learns_from_a_folder():
    labels = np.arange(64) % 2
    images = np.where(labels[:, None, None], *np.indices((6, 6))[:, None] % 2)
    np.savez("stripes.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    options = ["data.folder=.", "model.channels=[2]", "model.kernel_size=3", "training.epochs=20"]
    assert main(["run", *TINY, *(f"--set={option}" for option in options)]) == 0
    *_, last = csv.DictReader((runs()[0] / "metrics.csv").read_text().splitlines())
    assert float(last["analog_test_accuracy"]) == 1


def test_runs_in_the_same_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr(run_folder.time, "strftime", lambda form: "noon")
    assert [run_folder.new_folder(Path("runs")).name for _ in range(3)] == [
        "noon",
        "noon-2",
        "noon-3",
    ]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("mlp", [(784, 256), (256, 128), (128, 10)]),
        ("lenet", [(5, 5, 1, 16), (5, 5, 16, 32), (512, 128), (128, 10)]),
    ],
)
def test_the_shipped_configs(name, kernels):
    run = config_file.load(CONFIGS / f"{name}.toml")
    model = nnx.eval_shape(lambda: Network(run.model, (28, 28, 1), 10, rngs=nnx.Rngs(0)))
    assert [row.shape for row in ja.summary(model).layers.values()] == kernels


def test_overrides():
    run = config_file.load(
        CONFIGS / "mlp.toml",
        [
            "tile.forward.adc_bits = 6",
            "tile.backward.out_noise=None",
            "device.step=.01",
            "device.kind=SoftBounds",
            "pulses.length_management=False",
            "pulses.engine=exact",
            "data.folder=007",
        ],
    )
    changes = {"forward.adc_bits": 6, "backward.out_noise": None}
    assert run.tile == ja.presets.training_tile.replace(changes)
    assert run.algorithm.device == ja.devices.SoftBounds(step=0.01)
    assert run.algorithm.pulses == ja.Pulses(length_management=False, engine="exact")
    assert run.data.folder == str(Path.cwd() / "007")
    Path("resolved.toml").write_text(config_file.dumps(run))
    assert config_file.load(Path("resolved.toml")) == run
    restarted = config_file.load(Path("resolved.toml"), ["device.preset=gokmen_vlasov"])
    assert restarted.algorithm.device == ja.presets.gokmen_vlasov


def reloaded(run):
    Path("resolved.toml").write_text(config_file.dumps(run))
    return config_file.load(Path("resolved.toml"))


def test_every_aihwkit_preset_can_be_run_and_repeated():
    for name in ja.aihwkit.preset_names():
        run, setup = config_file.load(None, [f"aihwkit={name}"]), ja.aihwkit.preset(name)
        rule = run.hardware_aware if setup.memory else run.algorithm
        assert (run.tile, rule, run.memory) == (setup.tile, setup._rule, setup.memory)
        assert reloaded(run) == run


def test_any_device_and_algorithm_can_be_configured():
    Path("run.toml").write_text("""
        [device]
        kind = "Parallel"
        devices = ["ecram", {kind = "custom_device:Wearing", endurance = 5, drift.exponent = 0.1}]
        [algorithm]
        name = "buffered_transfer"
        buffer_mode = "none"
        middle_devices = [{kind = "PiecewiseStep", table_up = [1, 2]}]
        transfer_period = [1, 4]
        transfer_pulses.scheme = "implicit"
        fast_device = {kind = "OneSidedPair", device.preset = "pcm"}
    """)
    run = config_file.load(Path("run.toml"), ["pulses.scheme=none"])
    rule, wearing = run.algorithm, Wearing(endurance=5, drift=ja.devices.Drift(exponent=0.1))
    assert rule.device == ja.cells.Parallel(devices=[ja.presets.ecram, wearing])
    assert rule.fast_device == ja.cells.OneSidedPair(device=ja.presets.pcm)
    assert rule.middle_devices == (ja.devices.PiecewiseStep(table_up=[1, 2]),)
    assert (rule.buffer_mode, rule.pulses.scheme, rule.transfer_period) == ("none", "none", (1, 4))
    assert reloaded(run) == run

    changes = ["algorithm.name=agad", "device.preset=ecram", "algorithm.fast_device.step=0.1"]
    rule = config_file.load(Path("resolved.toml"), changes).algorithm
    assert (rule.chop_period, rule.fast_device) == (10, ja.presets.ecram.replace(step=0.1))


def test_a_transfer_algorithm_learns():
    assert main(["run", *TINY, "--set=algorithm.name=ttv2", "--set=training.epochs=8"]) == 0
    *_, last = csv.DictReader((runs()[0] / "metrics.csv").read_text().splitlines())
    assert float(last["analog_test_accuracy"]) > 0.8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_config_files_as_editors_save_them(encoding, newline):
    path = Path("sub/run.toml")
    path.parent.mkdir()
    path.write_text("seed = 3\n[data]\nfolder = 'Données \"1\"'\n", encoding, newline=newline)
    run = config_file.load(path)
    assert (run.seed, run.data.folder) == (3, str(Path.cwd() / "sub" / 'Données "1"'))
    path.write_text(config_file.dumps(run), "utf-8")
    assert config_file.load(path) == run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            b"[trainig]\nepochs = 1",
            "trainig.epochs is not a setting; did you mean 'training.epochs'",
        ),
        (b"[trainig]", "trainig is not a setting"),
        (b"", "holds no settings"),
        (b"format = 2\nnovelty = 1", "has format 2, and this version reads up to 1; upgrade"),
        (b"format = 'one'", "format is 'one'; use a whole number"),
        (b"epochs = 1", "did you mean 'training.epochs'"),
        (b"tile = 'ideal'", "such as tile.preset"),
        (b"[device]\npreset = 'gokmen_vlasov'\nkind = 'SoftBounds'", "keep one"),
        (b"[data]\nfolder = C:\\data", "is not TOML.*line 2"),
        (b"# caf\xe9", "save it as UTF-8"),
    ],
)
def test_bad_config_files(text, message):
    Path("run.toml").write_bytes(text)
    with refused(message):
        config_file.load(Path("run.toml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.toml"], "missing.toml cannot be read"),
        (["--set=tile.forward.out_noise=-1"], "tile.forward.out_noise is -1; use a finite number"),
        (["--set=tile.forward.adc_bits=0"], "tile.forward.adc_bits is 0"),
        (["--set=device.w_min=2"], "device.w_min is 2.0; use a value below w_max"),
        (["--set=training.epoch=2"], "did you mean 'training.epochs'"),
        (["--set=training.learning_rate=0,1"], "training.learning_rate is '0,1'"),
        (["--set=device.preset=gokmen"], "did you mean 'gokmen_vlasov'"),
        (["--set=device.kind=softbounds"], "did you mean 'SoftBounds'"),
        (["--set=algorithm.name=tikitaka"], "did you mean 'tiki_taka'"),
        (["--set=algorithm.name=ttv2", "--set=algorithm.fast_rate=0"], "algorithm.fast_rate is 0"),
        (["--set=algorithm.fast_rate=1"], "algorithm.fast_rate is not a setting"),
        (["--set=device.kind=OneSidedPair"], "device.device is missing"),
        (["--set=device.kind=nowhere:Mine"], "cannot be imported"),
        (["--set=device.kind=pathlib:Path"], "a subclass of ja.devices.Device"),
        (["--set=aihwkit=EcRam"], "did you mean 'EcRamPreset'"),
        (["--set=epochs"], "write name=value"),
        (["--set=data.folder=nowhere"], "not a folder"),
        (["--set=training.batch_size=9999"], "use at most the 1437 images"),
        (["--set=model.channels=[4,4]"], "use fewer layers"),
        (["--set=data.folder=~no-such-user/x"], "not a folder"),
        (["--set=training.learning_rate=" + "9" * 400], "use a finite number"),
        (
            ["--set=memory.kind=PCM", "--set=deployment.chips=1000000000"],
            "deployment.chips is 1000",
        ),
        (["--set=training.epochs=1000000000"], "training.epochs is 1000000000, more steps than"),
        (["--set=model.hidden=[1000000000]"], "model.hidden[0] is 1000000000"),
        (
            ["--set=model.hidden=[9000000, 9000000]"],
            "model.hidden is [9000000, 9000000], which needs",
        ),
        (["--set=data.pixels=true"], "data.pixels is True, which needs data.folder"),
        (["--seed=-1"], "seed is -1"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(arguments, message, capsys):
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not runs()


def test_a_bad_flag_gives_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--seed=x"])
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_run_that_diverges_says_so(capsys):
    assert main(["run", *TINY, "--set=training.learning_rate=3e38"]) == 1
    assert "lower training.learning_rate" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("method", "networks"), [("hardware_aware", ["analog", "digital"]), ("digital", ["digital"])]
)
def test_trained_networks_are_tested_on_drifting_chips(method, networks, capsys):
    settings = [
        *("aihwkit=StandardHWATrainingPreset", f"training.method={method}", "model.hidden=[]"),
        *("training.epochs=2", "training.optimizer=adam", "training.learning_rate=0.01"),
        *(["tile.weight_noise.additive=0.02"] if method != "digital" else []),
        "memory.compensation=none",
        *("deployment.chips=12", "deployment.seconds=[0, 1e25]"),
    ]
    assert main(["run", *(f"--set={setting}" for setting in settings)]) == 0
    (folder,) = runs()
    rows = list(csv.DictReader((folder / "drift.csv").read_text().splitlines()))
    assert [row["network"] for row in rows[::2]] == networks
    for early, late in zip(rows[::2], rows[1::2], strict=True):
        assert float(late["high"]) < float(early["low"]) < float(early["mean"])
        assert float(early["mean"]) > 0.8
    assert (folder / "drift.png").read_bytes().startswith(b"\x89PNG")
    assert "95 % intervals" in capsys.readouterr().out
    assert config_file.load(folder / "config.toml") == config_file.load(None, settings)


def halve(before, now):
    return 0.5


def test_memories_and_their_parts_come_from_tables(tmp_path):
    settings = [
        *("memory.kind=Hermes", "memory.mapping={kind='Table', conductances=[[0, 9], [9, 0]]}"),
        *(f"memory.compensation={__name__}:halve", "training.method=hardware_aware"),
        *("hardware_aware.remap.fraction=0.5", "tile.weight_scaling.per=tile"),
        *("tile.weight_noise.memory.preset=pcm_memory", "tile.input_range.initial=2"),
    ]
    experiment = config_file.load(None, settings)
    table = ja.memories.Table(conductances=[[0, 9], [9, 0]])
    assert experiment.memory == ja.memories.Hermes(mapping=table, compensation=halve)
    assert experiment.hardware_aware.remap == ja.WeightScaling(fraction=0.5)
    assert experiment.tile.weight_noise == ja.WeightNoise(memory=ja.presets.pcm_memory)
    (tmp_path / "all.toml").write_text(config_file.dumps(experiment))
    assert config_file.load(tmp_path / "all.toml") == experiment


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["deployment.chips=3"], "deployment is set, which needs a memory"),
        (["training.method=digital"], "set memory.preset"),
        (["training.optimizer=adam"], "training.optimizer is 'adam', which needs another method"),
        (["hardware_aware.sigmas=2"], "needs training.method='hardware_aware'"),
        (
            ["training.method=hardware_aware", "device.step=0.1"],
            "needs training.method='in_memory'",
        ),
        (["memory.drift_scale=2"], "memory names no memory; set memory.preset or memory.kind"),
        (["memory.kind=WanReRAM"], "deployment.seconds is 3.1536e.07, but WanReRAM was measured"),
        (["memory=pcm_memory"], "set a field, such as memory.preset"),
    ],
)
def test_deployment_settings_that_could_not_act_are_refused(settings, message):
    with refused(message):
        config_file.load(None, settings)


OWN = ["data.factory=own_code:signs", "training.epochs=20", "tile.preset=ideal"]


def run(*options):
    return main(["run", *(f"--set={option}" for option in options)])


@pytest.mark.parametrize(
    "options",
    [
        ["model.factory=own_code:tied", "model.digital=['layers/4']", "training.schedule=cosine"],
        [
            *("model.factory=own_code:Linen", "training.method=hardware_aware"),
            *("training.momentum=0.5", "training.weight_decay=0.001", "tile.input_range.warm_up=5"),
            *("memory.kind=PCM", "memory.compensation=none", "deployment.chips=2"),
        ],
    ],
    ids=["nnx", "linen"],
)
def test_a_users_own_model_and_data(options):
    assert run(*OWN, *options) == 0
    (folder,) = runs()
    *_, last = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    assert min(float(last[f"{name}_test_accuracy"]) for name in ("analog", "digital")) > 0.8
    assert config_file.load(folder / "config.toml") == config_file.load(None, [*OWN, *options])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.factory=own_cod:tied", "model.factory is 'own_cod:tied', which cannot be imported"),
        ("model.factory=own_code:tide", "has no attribute 'tide'"),
        ("model.factory=broken:model", "cannot be imported (ZeroDivisionError"),
        ("model.factory=own_code", "cannot be called"),
        ("model.factory=own_code:signs", "return a Flax module"),
        ("model.factory=own_code:too_narrow", "return the logits of the 2 classes"),
        ("model.factory=own_code:too_wide", "fails on inputs of shape (2, 3)"),
        ("data.factory=own_code:tied", "that needs no arguments"),
        ("data.factory=os:getpid", "return ((x_train, y_train)"),
        ("model.digital=['dense']", "model.digital[0] selects 'dense'"),
        ("model.resnet_depth=30", "use 6n + 2"),
        ("training.momentum=0.9", "needs another method"),
    ],
)
def test_bad_models_and_data_are_named(option, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("broken.py").write_text("1 / 0")
    assert run(*OWN, option) == 1
    assert message in capsys.readouterr().err
    assert not runs()


def test_the_resnet_config_has_the_published_size():
    experiment = config_file.load(CONFIGS / "resnet32.toml")
    model = nnx.eval_shape(lambda: ResNet(experiment.model, (32, 32, 3), 10, rngs=nnx.Rngs(0)))
    summary = ja.summary(model, jax.ShapeDtypeStruct((1, 32, 32, 3), "f"))
    assert (len(summary.layers), round(summary.parameters, -4)) == (32, 460_000)
