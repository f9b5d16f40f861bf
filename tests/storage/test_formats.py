"""Files that version 0.1.0 wrote. Every later version must open them, with these values."""

import csv
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_models as models
from flax import nnx
from stored_models import X
from support import KEY, assert_close, refused

import jaxanalog as ja
from jaxanalog._src.cli import config_file
from jaxanalog._src.cli.main import main
from jaxanalog.checkpoint import load

SAMPLES = Path(__file__).parents[1] / "formats" / "1"
EXPECTED = json.loads((SAMPLES / "expected_more.json").read_text())


def assert_stored(sample, **found):
    for name, values in found.items():
        np.testing.assert_allclose(values, EXPECTED[f"{sample}.{name}"], 1e-5, 1e-6, err_msg=name)


def conductances(chip):
    return np.concatenate([g.ravel() for _, g in sorted(ja.inference.conductances(chip).items())])


def test_in_memory_training_a_linen_layer_and_a_config():
    expected = {
        k: np.array(v, "f") for k, v in json.loads((SAMPLES / "expected.json").read_text()).items()
    }
    model = ja.nnx.AnalogLinear(4, 3, tile=ja.TileConfig(), rngs=nnx.Rngs(0))
    tx = ja.optim.sgd(0.1, ja.devices.Ideal(), key=jax.random.key(0))
    loaded = load(SAMPLES / "in_memory", model, tx, hardware="saved")
    state = loaded.optimizer.opt_state
    assert (loaded.step, loaded.metadata, state.count[...]) == (3, {"note": "format 1"}, 3)
    assert loaded.model.tile == ja.TileConfig(forward=ja.IO(out_noise=0.05), max_inputs=2)
    assert (type(state.rule).__name__, state.rule.device) == (
        "Agad",
        ja.devices.SoftBounds(step=0.01, step_variation=0.2),
    )
    np.testing.assert_array_equal(loaded.model.kernel[...], expected["kernel"])
    hidden = ja.probe.hidden((loaded.model, state))
    for name in ("fast.w", "slow.step_up", "buffer"):
        np.testing.assert_array_equal(hidden[name], expected[name])

    module = ja.linen.AnalogDense(3, tile=ja.TileConfig())
    chip = load(
        SAMPLES / "chip", module.init(jax.random.key(0), jnp.eye(4)), hardware="saved"
    ).model
    np.testing.assert_allclose(module.apply(chip, jnp.eye(4)), expected["chip"], atol=1e-6)

    run = config_file.load(SAMPLES / "config.toml")
    assert (run.seed, run.training.epochs, run.tile.forward.adc_bits) == (7, 3, 6)
    assert (run.algorithm.fast_rate, run.algorithm.device.step, run.memory.drift_scale) == (
        0.2,
        0.01,
        0.5,
    )


def test_a_calibrated_and_programmed_linen_network():
    module, variables = models.linen_network(1)
    chip = load(SAMPLES / "linen_chip", variables, hardware="saved").model
    assert_stored("linen_chip", conductances=conductances(chip), outputs=module.apply(chip, 4 * X))


def test_hardware_aware_training_goes_on_warming_up():
    loaded = load(SAMPLES / "warming_up", *models.hardware_aware(1))
    model, adam = loaded.model, loaded.optimizer.opt_state.inner[0]
    arrays = {name: getattr(model, name)[...] for name in ("kernel", "input_range", "out_scale")}
    assert_stored("warming_up", mu=adam.mu["kernel"][...], nu=adam.nu["kernel"][...], **arrays)
    assert (loaded.step, adam.count[...]) == (3, 3)
    model(10 * X)
    assert_stored("warming_up", next_range=model.input_range[...])


def test_a_drifted_chip():
    chip = load(SAMPLES / "drifted", models.layer(1), hardware="saved").model
    ((weights, _),) = ja.models.get_weights(chip, programmed=True).values()
    arrays = {name: getattr(chip, name)[...] for name in ("kernel", "input_range")}
    assert_stored("drifted", conductances=conductances(chip), weights=weights, **arrays)
    assert np.abs(chip(X) - X @ weights).mean() < 0.25 * np.abs(X @ weights).mean()


def test_a_bare_tile():
    tile = load(SAMPLES / "tile", models.tile(1)).model
    step_up = ja.probe.hidden(tile)["step_up"]
    assert_stored("tile", weights=tile.weights, weight_scale=tile.weight_scale, step_up=step_up)


@pytest.mark.parametrize(
    ("sample", "values"),
    [("real_matrix", np.arange(16.0).reshape(4, 4)), ("complex_matrix", [[1, 2j], [3j, 4]])],
)
def test_matrices(sample, values):
    matrix = load(SAMPLES / sample, ja.AnalogMatrix(np.zeros_like(values))).model
    np.testing.assert_array_equal(matrix @ np.eye(len(values)), values)


@pytest.mark.parametrize("sample", models.ADCS)
def test_tiles_with_a_users_function(sample):
    adc = models.ADCS[sample]
    tile = load(SAMPLES / sample, models.converting(adc, 1)).model
    assert_close(ja.tile.forward(KEY, tile, jnp.eye(4)), adc(KEY, X[:4, :3]))


def test_what_the_samples_tell_is_still_checked():
    for sample, adc in [("closure", models.scaled(3)), ("lambda", models.quarters)]:
        with refused("tile.forward.adc_function .* in the checkpoint"):
            load(SAMPLES / sample, models.converting(adc, 1))
    with refused("model is a real matrix in the checkpoint and a complex one here"):
        load(SAMPLES / "real_matrix", ja.AnalogMatrix(1j * np.eye(2)))


def test_a_cost_table():
    table = ja.costs.load(SAMPLES / "costs.toml")
    assert (table.source, table.adc_energy, table.adc_bits) == ("A sample", "1.67 pJ", 8)
    assert (table.pulse_energy, table.train_time) == ("2 pJ", None)


def assert_resumes(sample, folder, *options):
    """The twin has no noise, so it ends as in the run that was never stopped."""
    before = (folder / "metrics.csv").read_text()
    assert main(["run", "--resume", f"--output={folder}", "--devices=1", *options]) == 0
    after = (folder / "metrics.csv").read_text()
    assert after.startswith(before)
    losses = [float(row["digital_train_loss"]) for row in csv.DictReader(after.splitlines())]
    assert_stored(sample, digital_train_loss=losses)


def test_a_stopped_run_resumes(tmp_path, capsys):
    assert_resumes("run", shutil.copytree(SAMPLES / "run", tmp_path / "run"))
    assert "Resuming after step 4 of 6" in capsys.readouterr().out


def test_a_stopped_run_with_own_code_and_divided_data_resumes(tmp_path, capsys):
    folder = shutil.copytree(SAMPLES / "own_run", tmp_path / "run")
    shutil.copy(SAMPLES / "counts.npz", tmp_path)
    assert main(["run", "--resume", str(folder), "--devices=1"]) == 1
    assert "add --import custom_device" in capsys.readouterr().err
    assert_resumes("own_run", folder, "--import=custom_device")
    assert config_file.load(folder / "config.toml").data.pixels is True


def test_a_stored_memory_takes_either_estimator_of_drift():
    """Format 1 does not say which, and a translation from aihwkit has the other one."""
    stored = load(SAMPLES / "drifted", models.layer(1), hardware="saved").model
    (layer,) = ja.models.layers(stored).values()
    memory = layer.memory.replace(compensation_reads="single")
    own = ja.nnx.program(ja.models.reset(stored), memory, key=KEY)
    assert_stored("drifted", conductances=conductances(load(SAMPLES / "drifted", own).model))

    run = config_file.load(SAMPLES / "config.toml", ["memory.compensation_reads=single"])
    assert config_file.loads((SAMPLES / "config.toml").read_text(), SAMPLES, run) == run
