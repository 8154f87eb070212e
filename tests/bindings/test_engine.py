"""Tests of `Engine`'s Python API and of the package's exports."""

import ast
import importlib
import inspect
import subprocess
import sys

import pytest

import tiltlm
import tiny
from tiltlm import Engine, Request, RequestError, TiltError


def test_keywords_apply_to_plain_prompts_and_results_come_in_order():
    prompts = [
        "The lake",
        Request("The road", id="r", metadata={"a": 1}, max_tokens=2, ignore_eos=True),
        [5] * 2000,
        [5, 6],
    ]
    results = tiny.engine(max_batch=2).generate(prompts, n=2, max_tokens=5, ignore_eos=True)
    summary = [(result.id, result.index, len(result.token_ids), result.finish_reason) for result in results]
    assert summary == [
        (0, 0, 5, "length"),
        (0, 1, 5, "length"),
        ("r", 0, 2, "length"),
        (2, 0, 0, "error"),
        (3, 0, 5, "length"),
        (3, 1, 5, "length"),
    ]
    assert (results[2].prompt, results[2].metadata) == ("The road", {"a": 1})


def test_keywords_with_only_request_objects_are_rejected():
    with pytest.raises(RequestError, match="max_tokens"):
        tiny.engine().generate(Request("The"), max_tokens=3)


def test_streams_generate_and_a_manual_step_loop_may_overlap():
    engine, fields = tiny.engine(), {"seed": 0, "max_tokens": 6, "ignore_eos": True}
    handle, stream = engine.submit(Request("The lake", **fields)), engine.stream("The lake", **fields)
    first = next(stream)
    [completion] = engine.generate("The lake", **fields)
    assert "".join(chunk.text for chunk in [first, *stream]) == completion.text
    chunks = tiny.drain(engine)
    assert {chunk.handle for chunk in chunks} == {handle} and "".join(chunk.text for chunk in chunks) == completion.text


def test_leaving_a_stream_cancels_it():
    engine = tiny.engine()
    for _ in engine.stream("The lake", n=3, ignore_eos=True):
        break
    assert not engine.has_work and engine.stats().cache_bytes_used == 0


def test_closing_cancels_and_then_rejects_requests():
    with tiny.engine() as engine:
        engine.submit(Request("The lake"))
    assert [chunk.finish_reason for chunk in tiny.drain(engine)] == ["cancelled"]
    with pytest.raises(TiltError, match="closed"):
        engine.generate("The lake")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("device", "cuda:99"),
        ("dtype", "int8"),
        ("backend", "c"),
        ("max_batch", 0),
        ("cache_memory", "lots"),
    ],
)
def test_a_bad_option_is_named_before_anything_loads(name, value):
    with pytest.raises(TiltError, match=name):
        Engine("never-loaded", **{name: value})


def test_every_exported_name_exists():
    assert [getattr(tiltlm, name).__name__ for name in tiltlm.__all__] == tiltlm.__all__


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import tiltlm.cli; tiltlm.cli.app(['generate', '--help'], standalone_mode=False)", "torch"),
        ("from tiltlm import Engine", "wordfreq sentencex typer"),
        ("import tiltlm_kernels", "transformers tiltlm_engine"),
    ],
)
def test_heavy_modules_are_imported_lazily(program, absent):
    loaded = subprocess.check_output([sys.executable, "-c", program + "; import sys; print(*sys.modules)"], text=True)
    assert not set(loaded.splitlines()[-1].split()) & set(absent.split())


def test_type_checkers_see_the_same_names_as_lazy_imports():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(tiltlm))) if isinstance(node, ast.ImportFrom)]
    declared = {node.names[0].asname: node.module for node in imports if node.names[0].asname}
    assert sorted(declared) == tiltlm.__all__
    assert all(
        getattr(tiltlm, name) is getattr(importlib.import_module(module), name) for name, module in declared.items()
    )
