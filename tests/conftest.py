import dataclasses
import gc
import importlib.util
import logging
import os
import sys
from unittest import mock

import pytest
import torch

LONGEST = "test_compile.py", "test_released_manual.py", "test_server_page.py"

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
    # The longest files start first, or one worker would end with one of them alone.
    items.sort(key=lambda item: item.path.name not in LONGEST)
    gc.freeze()  # every full collection would otherwise walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that an earlier test ran has lowered it."""
    logging.getLogger("tiltlm").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILTLM_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def as_in_the_gpu_check(request, monkeypatch):
    """A test that has a GPU form may need only the core dependencies. Its CPU form is held to that too."""
    if "device" in request.fixturenames or request.node.get_closest_marker("cuda"):
        from tiltlm_engine.assets.lexicons.lexicon import embedded_lexicon

        embedded_lexicon.cache_clear()
        for name in ("vaderSentiment", "wordfreq", "sentencex"):
            monkeypatch.setitem(sys.modules, name, None)
    if torch.cuda.is_available():  # an engine compiles only what its test needs
        monkeypatch.setattr("tiltlm.engine.warm", lambda core: None)


@pytest.fixture
def device(request, monkeypatch):
    """For `tiny.on`. "replayed" is a CPU that runs the Triton kernels, and records and replays the graphs."""
    if request.param != "replayed":
        yield request.param
        return
    import replay
    import tiny

    monkeypatch.setattr("tiltlm_engine.runners.model_runner.default_recorder", replay.default_recorder)
    with tiny.native_loops(False):
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """It swaps Triton's functions for its own at each call of a device function. Once a launch is enough."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    swap, launch, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        if (is_core := function.__module__.startswith("triton.")) not in swapped:
            swapped.add(is_core)
            return swap(function)

    def launch_afresh(*arguments, **options):
        swapped.clear()
        return launch(*arguments, **options)

    # Its checks for overflow take half its time, and report only in debug mode.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    unchecked = mock.patch.object(interpreter.interpreter_builder, "options", options)
    launching = mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh)
    with unchecked, launching, mock.patch.object(interpreter, "_patch_lang", swap_once):
        yield
