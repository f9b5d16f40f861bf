"""The command goes on to the same bits after SIGKILL, and after SIGTERM in two processes.

    PYTHONPATH=tests/helpers python benchmarks/validation/resumes.py

It starts itself again as each new process.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import jax
import numpy as np

import jaxanalog as ja
from jaxanalog._src.cli.main import main
from jaxanalog._src.cli.training import Comparison

KILLS = 20
REPLICA = "replica:"


def results(folder):
    """Return a run's metrics, and the bytes of each array in its last checkpoint."""
    import orbax.checkpoint as ocp

    last = ja.checkpoint.steps(Path(folder, "checkpoints"))[-1]
    path = Path(folder, f"checkpoints/step-{last}/arrays").absolute()
    with ocp.PyTreeCheckpointer() as reader:
        names = reader.metadata(path).item_metadata.tree
        arrays = reader.restore(
            path, restore_args=dict.fromkeys(names, ocp.RestoreArgs(np.ndarray))
        )
    assert any(name.endswith("kernel") for name in arrays)
    return (
        Path(folder, "metrics.csv").read_text(),
        last,
        {k: a.tobytes() for k, a in arrays.items()},
    )


def _start(*arguments, environment=()):
    own = {"JAX_ENABLE_COMPILATION_CACHE": "false"} | {
        k: v for k, v in os.environ.items() if not k.startswith("SLURM_")
    }
    own["PYTHONPATH"] = os.pathsep.join(sys.path)  # It has the tests' helpers.
    return subprocess.Popen(
        [sys.executable, __file__, *map(str, arguments)],
        env=own | {"JAX_PLATFORMS": "cpu"} | dict(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _ended(*processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(p.args, p.returncode, *output)
        for p, output in zip(processes, outputs, strict=True)
    ]


def in_two_processes(options, signal_after=0):
    """Run the command over loopback. The second process gets SIGTERM after a step, if not 0."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--coordinator-address={address}", "--num-processes=2", "--process-id=0"]
    slurm = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
    return _ended(
        _start("replica", 0, *options, *flags),
        _start(
            "replica",
            signal_after,
            *options,
            environment=slurm | {"JAX_COORDINATOR_ADDRESS": address},
        ),
    )


def own_lines(process):
    """Return what the command printed, without the lines of JAX's collectives and of `replica`."""
    lines = (process.stdout + process.stderr).splitlines()
    return [line for line in lines if line and not line.startswith((REPLICA, "[Gloo]"))]


def replica_checksum(process):
    (line,) = (line for line in process.stdout.splitlines() if line.startswith(REPLICA))
    return line


def replica(signal_after, *options):
    """Be one process of a run, and print a checksum of its own copies of each step's state."""
    step, total = Comparison.step, 0

    def watched(self):
        nonlocal total
        import trainers  # It starts JAX, which must first have joined the cluster.

        step(self)
        for a in jax.tree.leaves(
            trainers.without_keys([one.parts for one in self.learners.values()])
        ):
            total = zlib.crc32(np.asarray(a.addressable_data(0)).tobytes(), total)
        if self.progress.step == int(signal_after):
            signal.raise_signal(signal.SIGTERM)

    Comparison.step = watched
    status = main(["run", *options])
    print(REPLICA, total)
    return status


def _wait(process, condition):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def check_kills(folder):
    """Each run is killed once, at a random time after its start or after its first checkpoint."""
    settings = (
        "model.hidden=[]",
        "training.epochs=3",
        "training.batch_size=4",
        "data.augment=true",
    )
    options = [*(f"--set={setting}" for setting in settings), "--resume"]
    cache = {"XDG_CACHE_HOME": str(folder / "cache"), "JAX_ENABLE_COMPILATION_CACHE": "true"}

    def start(name, every):
        arguments = [*options, f"--output={folder / name}", f"--save-every={every}"]
        return _start("command", *arguments, environment=cache)

    assert _ended(start("whole", 60))[0].returncode == 0
    rng, expected, during = np.random.default_rng(0), results(folder / "whole"), 0
    for number in range(KILLS):
        saved, process = folder / f"{number}/checkpoints", start(str(number), 0.05)
        if is_early := number % 5 == 0:
            time.sleep(rng.uniform(0, 4))
        else:
            least = rng.integers(1, 800)
            _wait(process, lambda: max(ja.checkpoint.steps(saved), default=0) >= least)  # noqa: B023
            time.sleep(rng.uniform(0, 0.15))
        process.kill()
        assert _ended(process)[0].returncode == -signal.SIGKILL
        is_saving, last = any(saved.glob("*.partial")), ja.checkpoint.steps(saved)[-1:]
        (resumed,) = _ended(start(str(number), 60))
        assert resumed.returncode == 0, resumed.stderr
        assert results(folder / str(number)) == expected
        during += is_saving
        when = "during a save" if is_saving else "at its start" if is_early else "between saves"
        print(f"killed {when}, with the last checkpoint at {last}: the same results", flush=True)
    assert 0 < during < KILLS


def check_processes(folder):
    settings = (
        "model.hidden=[]",
        "training.epochs=3",
        "training.batch_size=200",
        "memory.kind=PCM",
    )
    options = [*(f"--set={setting}" for setting in settings), "--resume"]
    for name, signal_after, status in [("whole", 0, 0), ("stopped", 9, 143), ("stopped", 0, 0)]:
        first, second = in_two_processes([*options, f"--output={folder / name}"], signal_after)
        assert (first.returncode, second.returncode) == (status, status), (
            first.stderr + second.stderr
        )
        assert replica_checksum(first) == replica_checksum(second)
        assert not own_lines(second), own_lines(second)
    assert results(folder / "stopped") == results(folder / "whole")
    assert len({(folder / name / "drift.csv").read_text() for name in ("whole", "stopped")}) == 1
    print("two processes: identical replicas, and the same results after SIGTERM", flush=True)


if __name__ == "__main__":
    roles = {
        "replica": replica,
        "command": lambda *a: main(["run", *a]),
    }
    checks = {"kills": check_kills, "processes": check_processes}
    if sys.argv[1:] and sys.argv[1] in roles:
        sys.exit(roles[sys.argv[1]](*sys.argv[2:]))
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as temporary:
            checks[name](Path(temporary))
