"""Pytest setup for all tests: markers, the `device` fixture, and patches that speed up Triton's interpreter."""

import dataclasses
import gc
import importlib.util
import logging
import os
import sys
from unittest import mock

import pytest
import torch

SLOWEST_FILES = "test_compile.py", "test_released_manual.py", "test_server_page.py"

# Triton reads this when it is imported. With a GPU the kernels run there instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if importlib.util.find_spec("hypothesis"):  # the GPU check runs without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("checkpoint"):
            item.add_marker("slow")
    if not torch.cuda.is_available():  # deselected, so that a skip means a missing tool or file
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
    # The slowest files start first, so that no worker is left running one after the others have finished.
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)
    gc.freeze()  # every full collection would otherwise walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def reset_log_level():
    """Resets the log level, which a command run by an earlier test may have lowered."""
    logging.getLogger("tiltlm").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True, scope="session")
def shared_cache_folder(tmp_path_factory):
    """Keeps the fixtures that outlive a test out of the user's cache folder too."""
    with mock.patch.dict(os.environ, TILTLM_CACHE=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(autouse=True)
def temporary_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILTLM_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def gpu_check_environment(request, monkeypatch):
    """Hides optional packages from tests that can run on a GPU, since the GPU check has only the core dependencies."""
    if "device" in request.fixturenames or request.node.get_closest_marker("cuda"):
        from tiltlm_engine.assets.lexicon import embedded_lexicon

        embedded_lexicon.cache_clear()
        for name in ("vaderSentiment", "wordfreq", "sentencex"):
            monkeypatch.setitem(sys.modules, name, None)
    if torch.cuda.is_available():  # an engine compiles only what its test needs
        monkeypatch.setattr("tiltlm.engine.warm_up", lambda core: None)


@pytest.fixture
def device(request, monkeypatch):
    """Yields a device for `tiny.engine_on`. "replayed" is a CPU that interprets Triton kernels and replays graphs."""
    if request.param != "replayed":
        yield request.param
        return
    import replay
    import tiny

    monkeypatch.setattr("tiltlm_engine.runners.model_runner.default_recorder", replay.default_recorder)
    with tiny.c_kernels(False):
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def faster_triton_interpreter():
    """Makes the interpreter patch `triton.language` once a launch, not at every call of a device function."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_lang_once(function):
        if (is_core := function.__module__.startswith("triton.")) not in patched:
            patched.add(is_core)
            return patch_lang(function)

    def reset_and_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    # The overflow checks take half the interpreter's time, and report only in debug mode.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    no_overflow_checks = mock.patch.object(interpreter.interpreter_builder, "options", options)
    launch_patch = mock.patch.object(interpreter.GridExecutor, "__call__", reset_and_launch)
    with no_overflow_checks, launch_patch, mock.patch.object(interpreter, "_patch_lang", patch_lang_once):
        yield
