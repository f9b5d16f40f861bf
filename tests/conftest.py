import importlib
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

# The tests' time is mostly that of compiling small programs. `make validate`, and CI's run of the
# demo, have the usual settings.
_OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _OLD_EMITTERS)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_enable_compilation_cache", False)  # The command would fill the user's.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_num_cpu_devices", 8)

# Each example compiles, so there are few of them, and no shrinking.
settings.register_profile(
    "default",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("default")
# Importing these changes the pulse engine.
collect_ignore = ["reference/adapter_as_if_large.py", "reference/adapter_in_kernel.py"]


def pytest_collection_modifyitems(items):
    listed = Path(__file__).with_name("long.txt").read_text().splitlines()
    for item in items:
        if item.nodeid.removeprefix("tests/") in listed:
            item.add_marker("long")


@pytest.fixture
def retune(monkeypatch):
    """Change a size that only tunes the speed, for one test."""

    def change(module, **sizes):
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)
        jax.clear_caches()

    yield change
    jax.clear_caches()


@pytest.fixture
def as_if_large(retune):
    """Send small tiles through the shortcut and the native loop, as large ones go."""
    retune(importlib.import_module("jaxanalog._src.write.pulses.engine"), _FEW=0, _FEW_IF_BUSY=0)


@pytest.fixture
def as_if_accelerator(monkeypatch):
    """Return a function after whose call the CPU runs the programs that a TPU would get."""
    platforms = importlib.import_module("jaxanalog._src.base.jax.platforms")
    updated = platforms.updated

    def elsewhere(change, *arguments):
        return updated(lambda _, *rest: change(platforms.OTHER, *rest), *arguments)

    def switch():
        monkeypatch.setattr(platforms, "updated", elsewhere)
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, default, **_: default(*a))
        jax.clear_caches()

    yield switch
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """One process can hold only so many compiled programs."""
    yield
    jax.clear_caches()
