"""One run, from its data to its results."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxanalog import _checks, _processes, _toml
from jaxanalog._runner import (
    cluster,
    config_file,
    data,
    deployment,
    report,
    resuming,
    sizes,
    stopping,
)
from jaxanalog._runner.diagnosis import diagnosis
from jaxanalog._runner.experiment import Experiment
from jaxanalog._runner.training import Comparison


def say(text: str) -> None:
    """Print, in the first process."""
    if jax.process_index() == 0:
        print(text, flush=True)


def run(
    experiment: Experiment,
    output: Path | None,
    resume: bool,
    devices: list[Any],
    save_every: float,
    diagnose: bool = False,
) -> None:
    """Train, test on any chips, and write the results. Every process makes the same call."""
    if diagnose and experiment.training.method == "digital":
        raise _processes.shared(
            ValueError("--diagnose needs another training.method; leave it out")
        )
    _processes.on_each(lambda: _checks.utf8_path("--output", output or report.RUNS))
    mesh = _processes.on_each(lambda: cluster.mesh(devices, experiment.training.batch_size))
    dataset = _processes.on_each(lambda: _dataset(experiment))
    resuming.check_same_everywhere(experiment, checksum := resuming.checksum(dataset))
    _processes.on_each(lambda: sizes.check_fits(experiment, dataset, len(devices)))
    comparison = _processes.on_each(lambda: Comparison(experiment, dataset, mesh))
    with contextlib.ExitStack() as held:
        folder = Path(_processes.on_first(lambda: str(_claimed(output, held))))
        _processes.on_first(lambda: _begin(experiment, folder, resume))
        checkpoints = resuming.Checkpoints(folder, experiment, dataset, checksum, comparison)
        if resume:
            checkpoints.restore(say)
            _processes.on_first(lambda: _note_pixels(experiment, folder))
        where = f", on {len(devices)} devices" if mesh else ""
        if comparison.progress.step < comparison.steps:
            say(
                f"Training on {len(dataset.train.labels):,} examples and testing on"
                f" {len(dataset.test.labels):,}{where}. The first step compiles."
            )
        with _plotted(folder / "curves.png", comparison.progress.metrics):
            _train(comparison, checkpoints, folder, save_every, _resumption(experiment, folder))
        say(f"Test accuracy: {_accuracies(comparison.progress.metrics[-1])}")
        if diagnose:
            learner = comparison.learners["analog"]
            say(f"\n{_processes.on_each(lambda: diagnosis(experiment, dataset, learner))}\n")
        if experiment.memory:
            networks = {name: learner.network for name, learner in comparison.learners.items()}
            table = deployment.deploy(experiment, dataset, networks, devices)
            _processes.on_first(lambda: report.write_drift(folder, table))
            say(f"Test accuracy on chips, with 95 % intervals for the mean:\n{table}")
        say(f"Results are in {folder}")


def _dataset(experiment: Experiment) -> data.Dataset:
    own = experiment.data
    if own.factory:
        return data.from_factory(own.factory, not experiment.model.factory, own.pixels)
    return data.load(own.folder, own.pixels)


def _claimed(output: Path | None, held: contextlib.ExitStack) -> Path:
    """Return the run's folder, which no other run can use until `held` is closed."""
    folder = report.new_folder(report.RUNS) if output is None else output
    if not (folder / report.CONFIG).exists():  # A folder of other files gets no lock file.
        report.check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    held.enter_context(report.locked(folder))
    return folder


def _begin(experiment: Experiment, folder: Path, resume: bool) -> None:
    """Write the run's config, or check the one that it has."""
    if resume and (folder / report.CONFIG).exists():
        old = config_file.rebuilt(_toml.read(folder / report.CONFIG), experiment)
        resuming.check_unchanged(old, experiment)
    else:
        report.check_unused(folder)
        report.write_text(folder / report.CONFIG, config_file.dumps(experiment))


def _note_pixels(experiment: Experiment, folder: Path) -> None:
    """Keep a `data.pixels` that a resumed run was given, so that its config still repeats it."""
    pixels, stored = experiment.data.pixels, _toml.read(folder / report.CONFIG)
    if pixels is not None and stored.get("data", {}).get("pixels") != pixels:
        report.write_text(folder / report.CONFIG, config_file.dumps(experiment))


def _resumption(experiment: Experiment, folder: Path) -> str:
    """Return the command that makes a run go on."""
    imports = "".join(f" --import {module}" for module in config_file.modules_of(experiment))
    return f"jaxanalog run --resume --output {report.quoted(folder)}{imports}"


@contextlib.contextmanager
def _plotted(path: Path, metrics: report.Metrics) -> Iterator[None]:
    """Draw the curves after the block. A run that stops early keeps the epochs that it finished."""
    try:
        yield
    except BaseException:
        if metrics and jax.process_index() == 0:
            with contextlib.suppress(OSError):
                report.plot(path, metrics)
        raise
    _processes.on_first(lambda: report.plot(path, metrics))


def _train(
    comparison: Comparison,
    checkpoints: resuming.Checkpoints,
    folder: Path,
    save_every: float,
    resumption: str,
) -> None:
    progress, written, saved_at = comparison.progress, 0, time.monotonic()
    options: dict[str, Any] = {"total": comparison.steps, "initial": progress.step, "unit": "step"}
    options |= {
        "mininterval": 0.1 if sys.stderr.isatty() else 5,
        "disable": jax.process_index() > 0,
    }

    with stopping.deferred() as signals, tqdm(**options) as bar:
        while True:
            if len(progress.metrics) > written:
                _processes.on_first(
                    lambda: report.write_metrics(folder / "metrics.csv", progress.metrics)
                )
                bar.set_postfix_str(_accuracies(progress.metrics[-1]), refresh=False)
                written = len(progress.metrics)
            # Whatever one process has met, all act at the same step.
            is_due = time.monotonic() - saved_at >= save_every
            signal, wants_save = _processes.largest(max(signals, default=0), is_due)
            if signal or wants_save or progress.step == comparison.steps:
                checkpoints.save()
                saved_at = time.monotonic()
            if signal:
                raise stopping.StoppedError(
                    f"stopped, and saved after step {progress.step:,}; go on with {resumption}",
                    signal,
                )
            if progress.step == comparison.steps:
                return
            comparison.step()
            bar.update()


def _accuracies(row: dict[str, float]) -> str:
    names = {"analog_test_accuracy": "analog", "digital_test_accuracy": "digital twin"}
    return ", ".join(f"{name} {row[key]:.1%}" for key, name in names.items() if key in row)
