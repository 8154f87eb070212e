"""Tests of `--ban FILE`, which reads banned phrases from a file."""

import json
from pathlib import Path

import pytest

import tiny
from tiltlm.cli.control_flags import AttributeFlags, ControlFlags

PHRASES = ["well, then", "apolog*", "lake"]
FILES = {
    "ban.txt": "\ufeffwell, then\r\n\r\napolog*\r\nlake\r\n",
    "banned": "well, then\napolog*\nlake",
    "ban.csv": 'Phrase,why\n"well, then",dull\napolog*,servile\nlake,wet\n',
    "ban.json": json.dumps(PHRASES, indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_phrases_and_not_its_name(run, name):
    Path(name).write_text(FILES[name], newline="")
    assert ControlFlags(ban=[name, "C#", "e.g."]).controls(AttributeFlags()) == [
        {"type": "ban", "phrases": [*PHRASES, "C#", "e.g."]}
    ]


def test_a_file_of_2500_phrases_is_enforced(run):
    Path("ban.txt").write_text("".join(f"word{k}\n" for k in range(2499)) + "lak*\n")
    flags = "generate", "The", "--seed", 0, "--json", "--logit-bias"
    [token] = tiny.tokenizer().encode(" lake")
    assert " lake" in json.loads(run(*flags, f"{token}=50"))["text"]
    assert " lak" not in json.loads(run(*flags, f"{token}=50", "--ban", "ban.txt"))["text"]


def test_a_missing_list_is_refused(run):
    assert "no such file" in run("generate", "The", "--ban", "bam.txt", status=2)
