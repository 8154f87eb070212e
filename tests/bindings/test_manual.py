"""The examples of the README and two guides run as they are written, with no file but the clone's examples."""

import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

import manual
import tiltlm
from http_load import serving
from tiltlm.cli import main
from tiltlm_engine.base.fields import declared_fields
from tiltlm_engine.controls import builtin
from tiltlm_engine.controls.base import _TYPES


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    shutil.copytree(manual.ROOT / "examples", "examples")

    def run(words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main(words[1:])
        out, err = capsys.readouterr()
        assert (words[0], exited.value.code) == ("tiltlm", 0), (words, err)
        return out

    return run


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(pytest.param(f"docs/{x}.md", marks=pytest.mark.slow) for x in ("tutorial", "conditional-steering")),
    ],
)
def test_every_example_runs_on_tiny_models(page, run_command, model_folder, classifier_folder, monkeypatch, capsys):
    models = dict.fromkeys(manual.CAUSAL_MODELS, model_folder) | {manual.CLASSIFIER: classifier_folder}
    settings = manual.make_hub_cache(Path("hub").resolve(), models)
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    with contextlib.ExitStack() as stack:
        for language, text in manual.read_code_blocks(page):
            if language == "python":
                exec(text, {})
                assert capsys.readouterr().out.strip()
            for words in manual.split_commands(text) if language == "sh" else ():
                if words[1] == "serve":
                    _, port = stack.enter_context(serving(*words[2:], env=os.environ | settings))
                elif words[0] != "curl":
                    output_path = Path(words[words.index("-o") + 1 if "-o" in words else -1])
                    assert run_command(words) or output_path.stat().st_size
                elif shutil.which("curl"):
                    reply = subprocess.check_output([word.replace(":8000", f":{port}") for word in words])
                    assert json.loads(reply)["choices"][0]["token_ids"]


@pytest.mark.checkpoint
def test_the_readmes_first_two_outputs_are_real(run_command):
    blocks = [block for block in manual.read_code_blocks("README.md") if block[0] in ("sh", "text")][:4]
    for (_, script), (_, output) in zip(blocks[::2], blocks[1::2], strict=True):
        assert output in run_command(*manual.split_commands(script))


def test_the_reference_lists_every_public_name_and_the_guide_has_its_examples_code():
    listed = (manual.ROOT / "docs/api.md").read_text().splitlines()
    assert [name for name in tiltlm.__all__ if f"### {name}" not in listed] == []
    _, example = manual.read_code_blocks("docs/own-controls.md")[0]
    assert example == (manual.ROOT / "examples/my_controls.py").read_text()


def test_the_readmes_links_resolve():
    """MkDocs checks those of the other pages."""
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (manual.ROOT / "README.md").read_text())
    assert links
    for path, anchor in links:
        content = (manual.ROOT / path).read_bytes().lower()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n".encode() in content


def test_the_tables_of_fields_are_current_and_leave_none_out():
    """If it fails, run scripts/make_reference.py."""
    reference, listed = runpy.run_path(manual.ROOT / "scripts/make_reference.py"), defaultdict(set)
    for page in (manual.ROOT / "docs").glob("*.md"):
        assert reference["regenerate_tables"](text := page.read_text()) == text, page.name
        for match in reference["FIELD_TABLE"].finditer(text):
            listed[match[2].split()[0]].update(re.findall(r"^\| `(\w+)`", match[0], re.MULTILINE))
    controls = [name for name in vars(builtin) if getattr(builtin, name) in _TYPES.values()]
    for name in {"Request", "EngineArgs", *controls} - {"Constraint"}:  # whose table is of the flags
        assert listed[name] == set(declared_fields(reference["class_named"](name))), name
