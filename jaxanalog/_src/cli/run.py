"""One run, from its data to its results."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxanalog._src.base import checks, toml_files
from jaxanalog._src.base.jax import processes
from jaxanalog._src.cli import (
    cluster,
    config_file,
    datasets,
    deployment,
    memory_limits,
    resuming,
    run_folder,
    stopping,
)
from jaxanalog._src.cli.experiment import Experiment
from jaxanalog._src.cli.run_diagnosis import diagnosis
from jaxanalog._src.cli.training import Comparison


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
        raise processes.shared(ValueError("--diagnose needs another training.method; leave it out"))
    processes.on_each(lambda: checks.utf8_path("--output", output or run_folder.RUNS))
    mesh = processes.on_each(lambda: cluster.mesh(devices, experiment.training.batch_size))
    if resume and output:
        begun = processes.on_first(lambda: resuming.checksum_at_start(output))
        experiment = processes.on_each(lambda: _with_pixels_as_begun(experiment, begun))
    dataset = processes.on_each(lambda: _dataset(experiment))
    resuming.check_same_everywhere(experiment, checksum := resuming.checksum(dataset))
    processes.on_each(lambda: memory_limits.check_fits(experiment, dataset, len(devices)))
    comparison = processes.on_each(lambda: Comparison(experiment, dataset, mesh))
    with contextlib.ExitStack() as held:
        folder = Path(processes.on_first(lambda: str(_claimed(output, held))))
        processes.on_first(lambda: _begin(experiment, folder, resume))
        checkpoints = resuming.Checkpoints(folder, experiment, checksum, comparison)
        if resume:
            checkpoints.restore(say)
            processes.on_first(lambda: _note_pixels(experiment, folder))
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
            say(f"\n{processes.on_each(lambda: diagnosis(experiment, dataset, learner))}\n")
        if experiment.memory:
            networks = {name: learner.network for name, learner in comparison.learners.items()}
            table = deployment.deploy(experiment, dataset, networks, devices)
            processes.on_first(lambda: run_folder.write_drift(folder, table))
            say(f"Test accuracy on chips, with 95 % intervals for the mean:\n{table}")
        say(f"Results are in {folder}")


def _dataset(experiment: Experiment) -> datasets.Dataset:
    own = experiment.data
    if own.factory:
        return datasets.from_factory(own.factory, not experiment.model.factory, own.pixels)
    return datasets.load(own.folder, own.pixels)


def _with_pixels_as_begun(experiment: Experiment, begun: int | None) -> Experiment:
    """Set `data.pixels` for a run of format 1 that divided data which are not marked as pixels."""
    folder = experiment.data.folder
    if begun is None or folder is None or experiment.data.pixels is not None:
        return experiment
    with contextlib.suppress(ValueError):
        if resuming.checksum(datasets.load(folder)) == begun:
            return experiment
    was_divided = resuming.checksum(datasets.divided(datasets.load(folder, pixels=False))) == begun
    return experiment.replace({"data.pixels": True}) if was_divided else experiment


def _claimed(output: Path | None, held: contextlib.ExitStack) -> Path:
    """Return the run's folder, which no other run can use until `held` is closed."""
    folder = run_folder.new_folder(run_folder.RUNS) if output is None else output
    if not (folder / run_folder.CONFIG).exists():  # A folder of other files gets no lock file.
        run_folder.check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    held.enter_context(run_folder.locked(folder))
    return folder


def _begin(experiment: Experiment, folder: Path, resume: bool) -> None:
    """Write the run's config, or check the one that it has."""
    if resume and (folder / run_folder.CONFIG).exists():
        old = config_file.rebuilt(toml_files.read(folder / run_folder.CONFIG), experiment)
        resuming.check_unchanged(old, experiment)
    else:
        run_folder.check_unused(folder)
        run_folder.write_text(folder / run_folder.CONFIG, config_file.dumps(experiment))


def _note_pixels(experiment: Experiment, folder: Path) -> None:
    """Keep a `data.pixels` that a resumed run was given, so that its config still repeats it."""
    pixels, stored = experiment.data.pixels, toml_files.read(folder / run_folder.CONFIG)
    if pixels is not None and stored.get("data", {}).get("pixels") != pixels:
        run_folder.write_text(folder / run_folder.CONFIG, config_file.dumps(experiment))


def _resumption(experiment: Experiment, folder: Path) -> str:
    """Return the command that makes a run go on."""
    imports = "".join(f" --import {module}" for module in config_file.modules_of(experiment))
    return f"jaxanalog run --resume --output {run_folder.quoted(folder)}{imports}"


@contextlib.contextmanager
def _plotted(path: Path, metrics: run_folder.Metrics) -> Iterator[None]:
    """Draw the curves after the block. A run that stops early keeps the epochs that it finished."""
    try:
        yield
    except BaseException:
        if metrics and jax.process_index() == 0:
            with contextlib.suppress(OSError):
                run_folder.plot(path, metrics)
        raise
    processes.on_first(lambda: run_folder.plot(path, metrics))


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
                processes.on_first(
                    lambda: run_folder.write_metrics(folder / "metrics.csv", progress.metrics)
                )
                bar.set_postfix_str(_accuracies(progress.metrics[-1]), refresh=False)
                written = len(progress.metrics)
            # Whatever one process has met, all act at the same step.
            is_due = time.monotonic() - saved_at >= save_every
            signal, wants_save = processes.largest(max(signals, default=0), is_due)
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
