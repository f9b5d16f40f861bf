"""Checkpoints under gs://, in a mock bucket that is a local folder. Nothing uses the network."""

import shutil
import socket
from pathlib import Path

import fsspec
import google.auth
import jax.numpy as jnp
import pytest
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils
from support import full_disk, refused

from jaxanalog.checkpoint import load, save, steps

TREE, FOLDER = {"w": jnp.arange(3.0)}, "gs://mock/run"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Map gs:// to a local folder for epath and for TensorStore. Return where `FOLDER` lies."""

    def local(path):
        return str(path).replace("gs://", f"{tmp_path}/")

    class Bucket(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(local(path))

        def glob(self, path):
            return [name.removeprefix(f"{tmp_path}/") for name in super().glob(path)]

    def forbidden(*arguments, **options):
        pytest.fail("the mock bucket was bypassed")

    bucket = Bucket(auto_mkdir=True)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: bucket)
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.setattr(
        gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": local(path)}
    )
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda path: False)
    # Should a later Orbax find another way, that way fails before it reaches any host.
    monkeypatch.setenv("TENSORSTORE_GCS_BACKEND", "no_such_driver")
    monkeypatch.setattr(fsspec, "filesystem", forbidden)
    monkeypatch.setattr(google.auth, "default", forbidden)
    monkeypatch.setattr(socket, "getaddrinfo", forbidden)
    monkeypatch.setattr(socket.socket, "connect", forbidden)
    return Path(local(FOLDER))


def test_steps_are_saved_kept_and_loaded(files):
    shutil.copytree(Path(__file__).parents[1] / "formats/1/in_memory", files)
    (files / "plots").mkdir()
    assert str(save(FOLDER, TREE)) == f"{FOLDER}/step-4"
    assert steps(FOLDER) == [3, 4]
    path = save(FOLDER, {"w": jnp.ones(3)}, keep=2)
    assert sorted(file.name for file in files.iterdir()) == ["plots", "step-4", "step-5"]
    assert load(path, TREE).model["w"].tolist() == [1, 1, 1]
    assert load(FOLDER, TREE, step=4).model["w"].tolist() == [0, 1, 2]
    assert load(files, TREE).step == 5
    (files / "step-5/arrays/manifest.ocdbt").write_bytes(b"")
    with refused(f"{FOLDER}/step-5/arrays/manifest.ocdbt is truncated.*load step=4"):
        load(FOLDER, TREE)


def test_an_unfinished_step_does_not_count_and_is_set_aside(files):
    for _ in range(2):
        save(FOLDER, TREE)
    (files / "step-1/index.json").unlink()
    assert load(FOLDER, TREE).step == 0
    assert load(save(FOLDER, TREE), TREE).step == 1
    assert (files / "step-1.damaged-1/hardware.json").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_write_leaves_the_last_checkpoint():
    save(FOLDER, TREE)
    with full_disk(20_000), pytest.raises(OSError, match=r"step-1 could not .*step-0 is intact"):
        save(FOLDER, TREE, keep=1, metadata={"text": "x" * 50_000})
    assert steps(FOLDER) == [0]
