"""A wheel, and a git URL, install and run away from the checkout."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import manual

ROOT = Path(__file__).parents[2]
SOURCES = ["kernels", "engine", "bindings", "setup.py", "pyproject.toml", "README.md", "LICENSE"]
BUILDS_MANYLINUX = (sys.platform, platform.machine()) == ("linux", "x86_64") and bool(shutil.which("gcc"))


def repaired(wheel):
    """Returns the wheel as `make wheel` tags it. auditwheel must find no library to bundle."""
    command = [sys.executable, "-m", "auditwheel", "repair", "--plat", "manylinux_2_28_x86_64", "--only-plat", wheel]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(command, cwd=wheel.parent, env=os.environ | {"PATH": path}, check=True)
    [result] = wheel.parent.glob("wheelhouse/*-cp311-abi3-manylinux_2_28_x86_64.whl")
    assert not [name for name in zipfile.ZipFile(result).namelist() if ".libs/" in name and not name.endswith("/")]
    return result


@pytest.mark.slow
@pytest.mark.parametrize("method", ["wheel", "git"])
def test_an_install_is_complete_and_runs_the_readme(method, tmp_path, model_folder, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    for built in source.rglob("*.so"):
        built.unlink()

    def pip(action, *arguments):
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
        subprocess.run([sys.executable, "-m", "pip", action, *options, *arguments], check=True)

    if method == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, source)
        [package] = tmp_path.glob("*.whl")
        package = repaired(package) if BUILDS_MANYLINUX else package
        monkeypatch.setenv("PATH", "")  # so there is no compiler
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email= commit -q --no-gpg-sign -m test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        monkeypatch.setenv("CC", "false")  # as on a machine with no compiler
        package = f"git+{source.as_uri()}"
    pip("install", "--target", site, package)

    # An editable install would fill any gap, so compare the files too.
    modules = {path.relative_to(source / root) for root in SOURCES[:3] for path in (source / root).rglob("*.py")}
    assert {path.relative_to(site) for path in site.rglob("*.py")} == modules
    if BUILDS_MANYLINUX:  # a compile error in the C extension would not fail the install
        assert len(list(site.glob("tiltlm_kernels/_native*.so"))) == (method == "wheel")
    assert sorted(os.listdir(site / "tiltlm/server/page")) == sorted(os.listdir(source / "bindings/tiltlm/server/page"))
    for folder in (f"tiltlm_engine/assets/{x}" for x in ("heads/packaged", "vectors/packaged", "traits/pairs")):
        assert sorted(os.listdir(site / folder)) == sorted(os.listdir(source / "engine" / folder))
    first_example = next(text for language, text in manual.read_code_blocks("README.md") if language == "sh")
    [[program, *arguments]] = manual.split_commands(first_example)
    settings = manual.make_hub_cache(tmp_path / "hub", dict.fromkeys(manual.CAUSAL_MODELS, model_folder))
    settings["PYTHONPATH"] = str(site)
    printed = subprocess.check_output([site / "bin" / program, *arguments], cwd=tmp_path, env=os.environ | settings)
    assert printed.count(b"steered    Cryptography is used by") == 3
    bench = [site / "bin" / program, "bench", "--rows", "2", "--new-tokens", "2", "--rounds", "1", "--no-peer"]
    printed = subprocess.check_output([*bench, "--device", "cpu"], cwd=tmp_path, env=os.environ | settings)
    assert (b"with the C loops" in printed) == (method == "wheel") or not BUILDS_MANYLINUX
