"""`jaxanalog run`."""

import argparse
import os
from pathlib import Path

from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import processes
from jaxanalog._src.cli import cluster, compile_cache, config_file, run_folder
from jaxanalog._src.cli.run import run as run_experiment

HELP = "train a network beside its digital twin, and test both on chips"
DESCRIPTION = """\
Train a network on analog tiles, beside its digital twin. With a memory, program both into chips,
and test those as they drift. The metrics, the resolved config, the checkpoints and the plots go
into a new folder in ./runs.

examples:
  jaxanalog run
  jaxanalog run --device device.toml --set algorithm.name=ttv2 --diagnose
  jaxanalog run job.toml --output results/job --resume"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "config",
        nargs="?",
        type=Path,
        metavar="CONFIG.toml",
        help="the experiment (default: a small network on the packaged handwritten digits)",
    )
    parser.add_argument(
        "--device",
        type=Path,
        metavar="FILE.toml",
        help="train on the device of this file, as jaxanalog fit writes it",
    )
    parser.add_argument(
        "--memory",
        type=Path,
        metavar="FILE.toml",
        help="test on chips with the memory of this file",
    )
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="let a --device or --memory file, or a resumed run's folder, import this module",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override a field, as in tile.forward.adc_bits=6; 'none' switches an effect off",
    )
    parser.add_argument(
        "--seed", type=int, help="the seed of every random draw (default: the config's)"
    )
    parser.add_argument(
        "--diagnose",
        action="store_true",
        help="after training, say what clips, saturates or is lost in noise in each layer",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="the run's folder (default: a new one in ./runs)",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="go on from the last whole checkpoint of --output, or of the latest run in ./runs",
    )
    parser.add_argument(
        "--save-every",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="the time between checkpoints (default: 60). Ctrl-C, SIGTERM and the end save too",
    )
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="split each batch over N JAX devices of each process (default: all)",
    )
    hosts = parser.add_argument_group(
        "several processes", "All must see the run's folder. Under srun, these come from Slurm."
    )
    hosts.add_argument("--coordinator-address", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num-processes", type=int, metavar="N", help="how many there are")
    hosts.add_argument("--process-id", type=int, metavar="I", help="this one's number, from 0")


def run(options: argparse.Namespace) -> None:
    """Join any cluster, read the config, and run it."""
    save_every = checks.number("--save-every", options.save_every, at_least=0)
    compile_cache.enable()
    given = options.coordinator_address, options.num_processes, options.process_id
    if found := cluster.find(*given, os.environ):
        cluster.join(found)
    config, output = options.config, options.output
    if options.resume:
        found_paths = processes.on_first(lambda: _resumed(options))
        config, output = (None if path is None else Path(path) for path in found_paths)
    sources = {"device": options.device, "memory": options.memory, "modules": options.modules}
    sources["is_named"] = config == options.config
    experiment = processes.on_each(lambda: config_file.load(config, options.set, **sources))
    experiment = experiment if options.seed is None else experiment.replace(seed=options.seed)
    devices = processes.on_each(lambda: cluster.devices(options.devices))
    run_experiment(experiment, output, options.resume, devices, save_every, options.diagnose)


def _resumed(options: argparse.Namespace) -> tuple[str | None, str]:
    """Return the config and the folder of a run that is to go on, or to start if it has not."""
    config, output = options.config, options.output
    if config and not config.is_file() and not output:  # The run's folder, in the config's place.
        config, output = None, config
    output = output or run_folder.latest_folder()
    is_described = options.set or options.seed is not None or options.device or options.memory
    if not config and (output / run_folder.CONFIG).exists():
        config = output / run_folder.CONFIG
    elif not config and not (options.output and is_described):
        raise ValueError(f"{output} holds no run to resume; check the path, or leave out --resume")
    return config and str(config), str(output)
