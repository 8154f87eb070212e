"""Atomic saves, and the removal of their temporary files."""

import subprocess
import sys

import filelock
import pytest

from tiltlm import TiltError
from tiltlm_engine.base.files import atomic_write

# As safetensors does, it writes a temporary file of its own beside the path that it is given.
SAVE_SCRIPT = """
import sys
from pathlib import Path
from tiltlm_engine.base.files import atomic_write

with atomic_write(Path(sys.argv[1])) as temp_path:
    (temporary := temp_path.with_name(".tmpA1b2C3")).write_text("saved")
    print(flush=True)
    input()
    temporary.replace(temp_path)
"""


def start_paused_save(path):
    """Returns a process that has written its temporary file and waits for a line of input before it finishes."""
    process = subprocess.Popen([sys.executable, "-c", SAVE_SCRIPT, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def save(path):
    with atomic_write(path) as temp_path:
        temp_path.write_text("next")


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_save_removes_the_temporary_files_of_killed_saves_but_not_running_ones(tmp_path, name):
    with start_paused_save(tmp_path / "a") as running, start_paused_save(tmp_path / "a") as killed:
        killed.kill()
        killed.wait()
        save(tmp_path / name)
        assert len(list(tmp_path.rglob(".tmp*"))) == 1
        running.communicate(b"\n")
    assert running.returncode == 0 and (tmp_path / "a").read_text() == "saved"
    assert {path.name for path in tmp_path.iterdir()} == {"a", name}


def test_nested_saves_in_one_process_keep_their_temporary_files(tmp_path):
    with atomic_write(tmp_path / "a") as temp_path:
        temp_path.write_text("outer")
        save(tmp_path / "b")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "outer", "b": "next"}


def test_a_save_works_without_file_locks_and_creates_no_folder(tmp_path, monkeypatch):
    with pytest.raises(TiltError, match="cannot write"):
        save(tmp_path / "absent" / "a")

    def unsupported(*args, **options):
        raise NotImplementedError

    monkeypatch.setattr(filelock.FileLock, "acquire", unsupported)
    save(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
