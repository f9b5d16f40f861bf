"""Keeping compiled programs from one run to the next."""

import contextlib
import os
from pathlib import Path

import jax

from jaxanalog._src.base import checks

_MOST_BYTES = 2**30


def enable() -> None:
    """Give JAX's persistent cache a folder of the user's, unless it has one or is switched off."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    try:
        base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
        folder = checks.utf8_path("the cache", Path(base or Path.home() / ".cache", "jaxanalog"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError, ValueError):  # Without a usable folder, each run compiles.
        return
    _prune(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # Building a model takes many small programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _prune(folder: Path) -> None:
    """Delete the programs that were used longest ago, until the rest are within the bound.

    JAX's own bound reads the whole folder at each write, under a lock that all runs share.
    """
    with contextlib.suppress(OSError):  # Another run is pruning too.
        entries = {path: path.stat() for path in folder.glob("*-cache")}
        total = 0
        for path in sorted(entries, key=lambda path: entries[path].st_atime, reverse=True):
            total += entries[path].st_size
            if total > _MOST_BYTES:
                path.unlink()
