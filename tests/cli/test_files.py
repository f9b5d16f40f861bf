"""Files are written whole, folders are not shared, and the cache has a bound."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import full_disk

import jaxanalog as ja
from jaxanalog._src.cli import compile_cache, run_folder
from jaxanalog._src.cli.main import main

TABLE = ja.SweepTable({"seconds": list(range(100))}, np.ones((100, 2)), 0.95)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and modes")


def test_a_full_disk_leaves_the_old_table_and_nothing_else(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with full_disk(100), pytest.raises(OSError, match=r"table\.csv could not be written"):
        TABLE.to_csv(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
    with pytest.raises(FileNotFoundError, match="could not be written"):
        TABLE.to_csv(tmp_path / "nowhere" / "table.csv")


@posix_only
def test_a_table_goes_through_links_and_pipes_and_stays_private(tmp_path):
    path, link, pipe = (tmp_path / name for name in ("table.csv", "link.csv", "pipe"))
    path.touch(0o600)
    link.symlink_to(path)
    TABLE.to_csv(str(link))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        TABLE.to_csv(pipe)
        assert reader.read() == path.read_bytes() != b""


def test_labels_and_headers_stay_text(tmp_path):
    labels = {"=name": ["=1+1", " @sum", "a, b\nc", -1.5]}
    ja.SweepTable(labels, np.ones((4, 2)), 0.95).to_csv(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        column = [row[0] for row in csv.reader(file)]
    assert column == ["'=name", "'=1+1", "' @sum", "a, b\nc", "-1.5"]


def test_a_folder_is_refused_until_its_run_has_died(tmp_path, capsys):
    hold = (
        "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); input('in')"
    )
    line = ["run", "--set=model.hidden=[]", "--devices=1", f"--output={tmp_path}", "--resume"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path / run_folder._LOCK], **pipes
    ) as other:
        assert other.stdout.read(2) == b"in"
        status = main(line)
        other.kill()
    assert status == 1
    assert "is in use by another run" in capsys.readouterr().err
    assert not (tmp_path / run_folder.CONFIG).exists()
    with run_folder.locked(tmp_path), pytest.raises(ValueError, match="in use"):
        run_folder.locked(tmp_path).__enter__()


def test_the_cache_keeps_the_programs_that_were_used_last(tmp_path, monkeypatch):
    folder, told = tmp_path / "jaxanalog", {}
    folder.mkdir()
    for name, time in {"a-cache": 3, "b-cache": 1, "c-cache": 2, "notes": 0}.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (time, time))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_MOST_BYTES", 25)
    monkeypatch.setattr(type(jax.config), "jax_enable_compilation_cache", True)
    monkeypatch.setattr(jax.config, "update", told.__setitem__)
    compile_cache.enable()
    assert Path(told["jax_compilation_cache_dir"]) == folder
    assert sorted(os.listdir(folder)) == ["a-cache", "c-cache", "notes"]
