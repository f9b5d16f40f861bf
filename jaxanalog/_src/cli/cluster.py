"""Joining other processes, and choosing the JAX devices of a run."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxanalog._src.base import checks

AXIS = "batch"
_FLAGS = ("--coordinator-address", "--num-processes", "--process-id")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")


class Cluster(NamedTuple):
    """The arguments of `jax.distributed.initialize`."""

    coordinator_address: str
    num_processes: int
    process_id: int
    local_device_ids: list[int] | None = None


def find(
    address: str | None, count: int | None, number: int | None, environment: Mapping[str, str]
) -> Cluster | None:
    """Return the cluster that the flags name, with the rest from Slurm, or None for one process."""

    def variable(*names: str) -> int | None:
        name = next((name for name in names if environment.get(name)), None)
        if name and not environment[name].strip().isdecimal():
            raise ValueError(f"{name} is {environment[name]!r}; set it to a whole number")
        return int(environment[name]) if name else None

    is_asked, devices = (address, count, number) != (None, None, None), None
    address = address or environment.get("JAX_COORDINATOR_ADDRESS")
    # A batch script has the job's counts too, but is one process. Only srun's tasks have a step.
    if nodes := environment.get("SLURM_STEP_NODELIST"):
        tasks = variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        job, step = variable("SLURM_JOB_ID") or 0, variable("SLURM_STEP_ID") or 0
        port = 61440 + (job + 97 * step) % 4096  # Jobs that share a node need different ports.
        address = address or f"{_first_node(nodes)}:{port}"
        count = tasks if count is None else count
        number = variable("SLURM_PROCID") if number is None else number
        has_one_gpu = re.fullmatch(r"[^,]+", environment.get("CUDA_VISIBLE_DEVICES", ""))
        if (tasks or 1) > (variable("SLURM_STEP_NUM_NODES") or 1) and not has_one_gpu:
            devices = [variable("SLURM_LOCALID") or 0]  # Tasks that share a node take a GPU each.
    elif not is_asked:
        return None
    if count == 1 and not number:
        return None
    if address is None or count is None or number is None:
        missing = _FLAGS[(address, count, number).index(None)]
        raise ValueError(
            f"{missing} is missing; give all of {', '.join(_FLAGS)}, or start with srun"
        )
    if not (parts := re.fullmatch(r".+:(\d+)", address)) or not 0 < int(parts[1]) < 2**16:
        raise ValueError(f"{_FLAGS[0]} is {address!r}; write the first process's HOST:PORT")
    count = checks.integer(_FLAGS[1], count, at_least=1)
    number = checks.integer(_FLAGS[2], number, at_least=0, at_most=count - 1)
    return Cluster(address, count, number, devices)


def _first_node(nodes: str) -> str:
    """Return the first name in Slurm's notation, such as "gpu[07-09,12],login"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def join(cluster: Cluster) -> None:
    """Wait for the other processes. JAX's own detection is off: it can query a cloud's server."""
    # The preemption service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    address = cluster.coordinator_address
    is_loopback = _LOOPBACK.fullmatch(address.rpartition(":")[0])
    jax.distributed.initialize(
        **cluster._asdict(),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if is_loopback else None,
    )


def devices(limit: int | None) -> list[jax.Device]:
    """Return the JAX devices of all processes, at most `limit` of each."""
    each = [jax.local_devices(process) for process in range(jax.process_count())]
    if limit is not None:
        checks.integer("--devices", limit, at_least=1, at_most=min(map(len, each)))
    return [device for local in each for device in local[:limit]]


def mesh(devices: list[jax.Device], batch_size: int) -> Mesh | None:
    """Return the mesh over which batches are split, or None for one JAX device."""
    if rest := batch_size % (count := len(devices)):
        raise ValueError(
            f"training.batch_size is {batch_size}, which {count} devices do not divide; use"
            f" {batch_size - rest + count}, or fewer devices with --devices"
        )
    return Mesh(np.array(devices), (AXIS,)) if count > 1 else None
