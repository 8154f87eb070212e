"""What a save leaves behind."""

import subprocess
import sys

import filelock
import pytest

from tiltlm import TiltError
from tiltlm_engine.base.files import replacing

# As safetensors does, it writes a temporary file of its own beside the path that it is given.
SAVER = """
import sys
from pathlib import Path
from tiltlm_engine.base.files import replacing

with replacing(Path(sys.argv[1])) as draft:
    (own := draft.with_name(".tmpA1b2C3")).write_text("saved")
    print(flush=True)
    input()
    own.replace(draft)
"""


def saving(path):
    process = subprocess.Popen([sys.executable, "-c", SAVER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def save(path):
    with replacing(path) as draft:
        draft.write_text("next")


@pytest.mark.parametrize("name", ["a", "b"])
def test_the_next_save_removes_a_killed_saves_draft_and_no_running_one(tmp_path, name):
    with saving(tmp_path / "a") as running, saving(tmp_path / "a") as killed:
        killed.kill()
        killed.wait()
        save(tmp_path / name)
        assert len(list(tmp_path.rglob(".tmp*"))) == 1
        running.communicate(b"\n")
    assert running.returncode == 0 and (tmp_path / "a").read_text() == "saved"
    assert {path.name for path in tmp_path.iterdir()} == {"a", name}


def test_two_saves_of_one_process_keep_their_drafts(tmp_path):
    with replacing(tmp_path / "a") as draft:
        draft.write_text("outer")
        save(tmp_path / "b")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "outer", "b": "next"}


def test_a_save_needs_no_locks_and_makes_no_folder(tmp_path, monkeypatch):
    with pytest.raises(TiltError, match="cannot write"):
        save(tmp_path / "absent" / "a")

    def unsupported(*arguments, **options):
        raise NotImplementedError

    monkeypatch.setattr(filelock.FileLock, "acquire", unsupported)
    save(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
