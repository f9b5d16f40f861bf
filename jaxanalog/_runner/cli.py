"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax
from tqdm import tqdm

import jaxanalog
from jaxanalog._runner import config_file, data, deployment, report
from jaxanalog._runner.experiment import Experiment
from jaxanalog._runner.training import Comparison


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxanalog: error: {message}; see '{self.prog} --help'\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxanalog", description=jaxanalog.__doc__)
    parser.add_argument("--version", action="version", version=jaxanalog.__version__)
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        help="train a network beside its digital twin, and test both on chips",
        description="Train a network on analog tiles, beside its digital twin. With a memory,"
        " program both into chips, and test those as they drift. The metrics, the resolved config"
        " and the plots go into a new folder in ./runs.",
    )
    run.add_argument(
        "config",
        nargs="?",
        type=Path,
        metavar="CONFIG.toml",
        help="the experiment (default: a small network on the packaged handwritten digits)",
    )
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override a field, as in tile.forward.adc_bits=6; 'none' switches an effect off",
    )
    run.add_argument(
        "--seed", type=int, help="the seed of every random draw (default: the config's)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        experiment = config_file.load(options.config, options.set)
        _run(experiment if options.seed is None else experiment.replace(seed=options.seed))
    except (ValueError, TypeError, FloatingPointError) as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error}; check the path, its permissions and the free space")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        return _fail("out of memory; use a smaller model or training.batch_size")
    except KeyboardInterrupt:
        print("jaxanalog: interrupted", file=sys.stderr)
        return 130
    return 0


def _fail(message: str) -> int:
    print("jaxanalog: error:", " ".join(message.splitlines()), file=sys.stderr)
    return 1


def _run(experiment: Experiment) -> None:
    if experiment.data.factory:
        dataset = data.from_factory(experiment.data.factory, not experiment.model.factory)
    else:
        dataset = data.load(experiment.data.folder)
    comparison = Comparison(experiment, dataset)
    folder = report.new_folder(Path("runs"))
    (folder / "config.toml").write_text(config_file.dumps(experiment), encoding="utf-8")
    print(
        f"Training on {len(dataset.train.labels):,} examples and testing on"
        f" {len(dataset.test.labels):,}. The first step compiles.",
        flush=True,
    )
    metrics = []
    steps = experiment.training.epochs * comparison.steps_per_epoch
    try:
        with tqdm(total=steps, unit="step", mininterval=0.1 if sys.stderr.isatty() else 5) as bar:
            for row in comparison.epochs(bar.update):
                metrics.append(row)
                report.write_metrics(folder / "metrics.csv", metrics)
                bar.set_postfix_str(_accuracies(row), refresh=False)
    finally:  # A run that stops early keeps the epochs that it finished.
        if metrics:
            report.plot(folder / "curves.png", metrics)
    print(f"Test accuracy: {_accuracies(metrics[-1])}", flush=True)
    if experiment.memory:
        networks = {name: learner.network for name, learner in comparison.learners.items()}
        table = deployment.deploy(experiment, dataset, networks)
        table.to_csv(folder / "drift.csv")
        report.plot_drift(folder / "drift.png", table)
        print(f"Test accuracy on chips, with 95 % intervals for the mean:\n{table}")
    print(f"Results are in {folder}")


def _accuracies(row: dict[str, float]) -> str:
    names = {"analog_test_accuracy": "analog", "digital_test_accuracy": "digital twin"}
    return ", ".join(f"{name} {row[key]:.1%}" for key, name in names.items() if key in row)
