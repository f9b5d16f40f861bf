"""The command, stopped and resumed, and on several devices and processes."""

import csv
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
import resumes
from support import full_disk, refused

from jaxanalog._src.cli import cluster
from jaxanalog._src.cli.main import main
from jaxanalog._src.cli.training import Comparison

SMALL = ["--set=model.hidden=[]", "--set=training.epochs=3", "--set=training.batch_size=200"]
NOISY = [*SMALL, "--set=data.augment=true", "--devices=1"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of 21 steps that was never stopped, with checkpoints of its last two."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert main(["run", *NOISY, "--save-every=0", f"--output={folder}"]) == 0
    return folder


def signal_after(monkeypatch, signals):
    step = Comparison.step

    def signalling(self):
        step(self)
        for number in signals.pop(self.progress.step, []):
            signal.raise_signal(number)

    monkeypatch.setattr(Comparison, "step", signalling)


def test_signals_save_and_the_run_ends_as_if_never_stopped(finished, monkeypatch, capsys):
    handler = signal.getsignal(signal.SIGINT)
    signal_after(monkeypatch, {7: [signal.SIGINT], 10: [signal.SIGTERM], 15: [signal.SIGINT] * 2})
    assert main(["run", *NOISY]) == 130
    (folder,) = Path("runs").iterdir()
    assert (
        f"saved after step 7; go on with jaxanalog run --resume --output {folder}"
        in capsys.readouterr().err
    )
    assert main(["run", "--resume", "--devices=1"]) == 143
    assert main(["run", *NOISY, "--resume", f"--output={folder}"]) == 130
    capsys.readouterr()
    assert main(["run", "--resume", str(folder), "--devices=1"]) == 0
    assert "Resuming after step 10 of 21" in capsys.readouterr().out
    assert resumes.results(folder) == resumes.results(finished)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_damaged_checkpoint_is_set_aside_and_a_full_disk_loses_nothing(finished, capsys):
    shutil.copytree(finished, "run")
    Path("run/checkpoints/step-21/index.json").write_text("{")
    with full_disk(2000):
        assert main(["run", "--resume", "--output=run", "--devices=1"]) == 1
    printed = capsys.readouterr()
    assert "set aside as step-21.damaged-1" in printed.out
    assert "step-21 could not be written (File too large), and step-20 is intact" in printed.err
    assert main(["run", "--resume", "--output=run", "--devices=1"]) == 0
    assert resumes.results("run") == resumes.results(finished)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--resume"], "--resume finds no run in ./runs"),
        (["--output=run"], "which holds a run; add --resume"),
        (["--output=run/checkpoints", "--resume", "--seed=1"], "holds files but no run"),
        (["--output=nur", "--resume"], "nur holds no run to resume"),
        (["--resume", "nur"], "nur holds no run to resume"),
        (["run", "--resume", "--seed=1"], "seed is 1, but the run began with 0"),
        (
            ["run", "--resume", "--set=tile.forward.adc_bits=4"],
            "adc_bits is 4, but the run began with 9",
        ),
        (["--devices=9"], "--devices is 9; use a whole number from 1 to 8"),
        (["--devices=3"], "training.batch_size is 16, which 3 devices do not divide; use 18"),
        (["--save-every=-1"], "--save-every is -1.0"),
        (["--process-id=1"], "--coordinator-address is missing"),
    ],
)
def test_bad_input_loses_nothing(finished, arguments, message, capsys):
    before = resumes.results(shutil.copytree(finished, "run"))
    assert main(["run", "--devices=1", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert resumes.results("run") == before


@pytest.mark.parametrize("fault", ["config", "data", "checkpoints"])
def test_a_run_that_has_changed_is_not_resumed(finished, fault, capsys):
    folder = shutil.copytree(finished, Path("run"))
    options = []
    if fault == "config":
        config = folder / "config.toml"
        config.write_text(config.read_text().replace("epochs = 3", "epochs = 4"))
    elif fault == "data":
        images, labels = np.ones((200, 8, 8)), np.arange(200) % 10
        np.savez("other.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
        options = ["--set=data.folder=other.npz"]
    else:
        for path in folder.glob("checkpoints/*/index.json"):
            path.unlink()
    assert main(["run", "--resume", "run", "--devices=1", *options]) == 1
    messages = {"config": "training.epochs is 4, but", "data": "data have changed"}
    assert messages.get(fault, "no earlier checkpoint is whole") in capsys.readouterr().err
    assert len(list(folder.glob("checkpoints/step-2[01]"))) == 2


def rows(folder):
    return list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))


def test_two_processes_stop_together_and_resume_on_other_devices(finished, capsys):
    """The first is started by flags, and the second as by Slurm. Only the second gets SIGTERM."""
    options = [*SMALL, "--set=data.augment=true", "--output=run"]
    first, second = resumes.in_two_processes(options, signal_after=9)
    assert (first.returncode, second.returncode) == (143, 143), first.stderr + second.stderr
    assert "on 2 JAX devices" in first.stdout
    assert "saved after step 9" in first.stderr
    assert resumes.own_lines(second) == []
    assert resumes.replica_checksum(first) == resumes.replica_checksum(second)

    assert main(["run", "--resume", "run"]) == 0
    assert "on 8 JAX devices" in capsys.readouterr().out
    for split, whole in zip(rows("run"), rows(finished), strict=True):
        for name, tolerance in [("digital_train_loss", 1e-5), ("analog_train_loss", 0.05)]:
            assert float(split[name]) == pytest.approx(float(whole[name]), rel=tolerance)


SRUN = {"SLURM_JOB_ID": "4097", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
NODES = {"SLURM_STEP_NODELIST": "rack[1-2]-gpu[07-09,12],login", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ((None, None, None), {}, None),
        ((None, None, None), SRUN, None),
        ((None, None, None), SRUN | NODES, ("rack1-gpu07:61441", 4, 3, [1])),
        (
            (None, None, None),
            SRUN | NODES | {"CUDA_VISIBLE_DEVICES": "0"},
            ("rack1-gpu07:61441", 4, 3, None),
        ),
        (("a:1", None, None), SRUN | NODES | {"SLURM_STEP_NUM_NODES": "4"}, ("a:1", 4, 3, None)),
        (
            (None, None, None),
            SRUN | NODES | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
            None,
        ),
        ((None, 2, 0), {"JAX_COORDINATOR_ADDRESS": "a:1"}, ("a:1", 2, 0, None)),
    ],
)
def test_the_cluster_comes_from_flags_or_slurm(flags, environment, expected):
    assert cluster.find(*flags, environment) == expected


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (("a", 2, 0), {}, "write the first process's HOST:PORT"),
        (("a:1", 2, 2), {}, "--process-id is 2; use a whole number from 0 to 1"),
        (("a:1", None, 0), {}, "--num-processes is missing"),
        ((None, None, None), NODES | {"SLURM_NTASKS": "two"}, "SLURM_NTASKS is 'two'"),
    ],
)
def test_bad_clusters(flags, environment, message):
    with refused(message):
        cluster.find(*flags, environment)


def test_jax_is_told_everything_and_detects_nothing(monkeypatch):
    told = {}
    monkeypatch.setattr(jax.distributed, "initialize", told.update)
    monkeypatch.setattr(jax.config, "update", told.__setitem__)
    cluster.join(cluster.Cluster("127.0.0.1:1", 2, 1))
    assert told["cluster_detection_method"] == "deactivate"
    assert told["coordinator_bind_address"] == told["coordinator_address"] == "127.0.0.1:1"
    assert (told["num_processes"], told["process_id"], told["jax_enable_preemption_service"]) == (
        2,
        1,
        False,
    )
