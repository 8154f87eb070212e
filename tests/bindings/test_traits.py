"""Traits by name: their pairs, fitting on first use, the cache, and who may start a fitting."""

import asyncio
import gc
import json
import os
import shutil
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tiny
from tiltlm import AsyncEngine, Engine, Preset, Probe, Request, RequestError, Steer, Vector
from tiltlm.engine import core_of
from tiltlm.training import traits as fitting
from tiltlm_engine.assets.traits import TRAITS, Pair, read_pairs
from tiltlm_engine.base.files import cache_folder
from tiltlm_engine.requests.request import ServingLimits

PAIRS = [Pair("The road", "the lake and the calm water", "the key and the cipher")] * 4


@pytest.fixture
def fitted(monkeypatch):
    """Lists the traits that get fitted, each for two steps on a few short pairs."""
    calls = []
    monkeypatch.setattr(fitting, "read_pairs", lambda trait: calls.append(trait) or PAIRS)
    monkeypatch.setattr("tiltlm.training.vectors.default_steps", lambda _: 2)
    return calls


def cached_files():
    return sorted(cache_folder().glob("traits/*/*.safetensors"))


def tokens(engine, vector, strength=3):
    return engine.generate("The", controls=[Steer(vector, strength)], seed=0, max_tokens=6)[0].token_ids


@pytest.mark.parametrize("trait", TRAITS)
def test_each_trait_has_whole_and_distinct_pairs(trait):
    pairs = read_pairs(trait)
    assert len({x.prompt for x in pairs}) == len(pairs) >= 80 and all(all(x) and x.toward != x.away for x in pairs)


def test_a_trait_is_fitted_once_and_later_engines_read_it(fitted):
    first = tokens(engine := tiny.engine(), "formal")
    [path] = cached_files()
    assert first == tokens(engine, path) == tokens(tiny.engine(), "formal") != tokens(engine, "formal", -3)
    tokens(tiny.engine(weights="int8"), "formal")
    assert fitted == ["formal"] and Vector.load(path).training["trait"] == "formal"


def test_a_damaged_file_and_one_for_other_weights_are_fitted_again(fitted, caplog):
    expected = tokens(tiny.engine(), "warm")
    [path] = cached_files()
    path.write_bytes(path.read_bytes()[:-9])
    assert tokens(tiny.engine(), "warm") == expected and "must be fitted again" in caplog.text
    changed = tiny.model()
    changed.get_input_embeddings().weight.data.neg_()
    tokens(tiny.engine_for(changed), "warm")
    assert fitted == ["warm"] * 3 and cached_files() == [path]


def test_a_cache_that_cannot_be_written_only_warns(fitted, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILTLM_CACHE", str(tmp_path / "file"))
    assert tokens(engine := tiny.engine(), "warm") == tokens(engine, "warm")
    assert fitted == ["warm"] and "was not cached" in caplog.text


def test_two_engines_that_need_one_trait_fit_it_once(fitted, monkeypatch):
    monkeypatch.setattr(fitting, "read_pairs", lambda trait: time.sleep(0.2) or fitted.append(trait) or PAIRS)
    with ThreadPoolExecutor(2) as pool:  # each opens the lock file itself, as a process would
        one, other = pool.map(tokens, [tiny.engine(), tiny.engine()], ["civil"] * 2)
    assert one == other and fitted == ["civil"]


@pytest.mark.slow
def test_two_processes_leave_one_good_file(tmp_path):
    tiny.save_model(tmp_path / "model", tiny.model(max_position_embeddings=256))
    command = [sys.executable, "-m", "tiltlm", "generate", "The", "--vector", "formal", "--seed", "0"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    processes = [subprocess.Popen([*command, "--model", tmp_path / "model"], text=True, **options) for _ in range(2)]
    (one, one_log), (other, other_log) = (process.communicate() for process in processes)
    assert one == other != "" and (one_log + other_log).count("fitting the trait") == 1
    [path] = cached_files()
    assert Vector.load(path).training["examples"] == [80, 80]
    assert {x.suffix for x in path.parent.iterdir()} == {".safetensors", ".lock"}


def test_an_untrusted_request_never_starts_a_fitting(fitted):
    request = Request("The", controls=[Steer("playful")])
    with pytest.raises(RequestError, match="serve --vector playful"):
        core_of(tiny.engine()).prepare(request, ServingLimits(names_only=True))
    with pytest.raises(RequestError, match="is not loaded"):
        (engine := tiny.engine(allow_paths=False)).generate(request)
    assert not fitted
    engine.register("fun", "playful")
    assert tokens(engine, "fun") == tokens(engine, "playful") and fitted == ["playful"]


def test_a_preset_loads_its_traits_for_clients(fitted):
    when = {"vector": "simple", "layer": 1, "above": 0}
    engine = tiny.engine(allow_paths=False)
    preset = Preset({"controls": [{"type": "steer", "vector": "sentiment", "strength": -1, "when": when}]})
    request = Request.from_dict(preset.checked(engine).apply({"prompt": "The"}))
    assert engine.generate(request)[0].target == "negative" and fitted == ["sentiment", "simple"]


def test_a_registered_name_or_a_file_wins(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (engine := tiny.engine()).register("warm", tiny.vector(0))
    tiny.vector(1).save("formal")
    assert [tokens(engine, x) for x in ("warm", "formal")] == [tokens(engine, tiny.vector(x)) for x in (0, 1)]
    assert not fitted


def test_fitting_leaves_running_requests_alone(fitted):
    plain = [Request(x, seed=0, max_tokens=20, min_tokens=20) for x in ("The", "A lake")]
    requests = [*plain, Request("The", controls=[Probe("concise", layer=1)], seed=0)]

    async def run():
        async with AsyncEngine(tiny.engine()) as engine:
            return await engine.generate(requests)

    together = asyncio.run(run())
    shutil.rmtree(cache_folder() / "traits")
    assert [x.token_ids for x in together] == [x.token_ids for x in tiny.engine().generate(requests)]
    assert [x.token_ids for x in together[:2]] == [x.token_ids for x in tiny.engine().generate(plain)]
    assert fitted == ["concise"] * 2


def test_a_dropped_engine_is_freed_without_the_collector():
    gc.disable()
    try:
        reference = weakref.ref(tiny.engine())
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["base", "encoder-decoder"])
def test_a_model_with_no_chat_template_is_fitted_on_the_replies(fitted, kind):
    model = tiny.model() if kind == "base" else tiny.seq2seq("t5")
    engine = Engine.from_model(model, tiny.sentencepiece_like() if kind == "base" else tiny.tokenizer())
    assert tokens(engine, "formal", 30) != tokens(engine, "formal", -30)


def test_the_commands_list_and_use_traits(run, fitted):
    def states():
        return {row["name"]: row["state"] for row in json.loads(run("vector", "list", "--json"))}

    assert states() == dict.fromkeys(TRAITS, "not fitted yet") and not fitted
    flags = ["--strength", 2, "--seed", 0, "--json"]
    record = json.loads(run("generate", "The", "--sentiment", "negative", *flags))
    [path] = cached_files()
    assert record["token_ids"] == tiny.engine().generate("The", controls=[Steer(path, -2)], seed=0)[0].token_ids
    assert (record["target"], states()["sentiment"], states()["warm"]) == ("negative", "fitted", "not fitted yet")
    assert str(path) in run("vector", "list")
    assert "--method lookahead" in run("generate", "The", "--sentiment", "positive", "--strength", 5, status=2)


def test_a_job_from_when_sentiment_meant_another_method_resumes_with_that(run, fitted):
    job = ["batch", "notes.txt", "--sentiment", "positive", "--strength", 30, "--max-tokens", 3, "--seed", 0]
    run(*job, "--method", "valence", "-o", "whole.jsonl", "--ordered")
    run(*job, "--method", "valence", "-o", "out.jsonl", "--ordered", "--limit", 1)
    record = json.loads((job_file := Path("out.jsonl.job.json")).read_text())
    del record["job"]["field_defaults"]["verify"]  # as a release without that control wrote it
    job_file.write_text(json.dumps(record))
    run(*job, "-o", "out.jsonl", "--ordered")
    whole, resumed = (
        [json.loads(line)["token_ids"] for line in Path(x).read_text().splitlines()]
        for x in ("whole.jsonl", "out.jsonl")
    )
    assert resumed == whole and len(whole) > 1 and not fitted


def test_a_table_of_prompts_and_replies_trains_as_a_trait_does(run, fitted):
    rows = ["My pairs", "", "Question;Good;Bad", *(";".join(x) for x in PAIRS), "A prompt;with one reply;"]
    Path("pairs.csv").write_text("\r\n".join(rows), "utf-8-sig")
    run("vector", "train", "pairs.csv", "--prompt-column", "question", "--toward", "good", "--away", "bad", "-o", "v")
    expected = fitting.fit_trait(tiny.engine(), "formal")
    torch.testing.assert_close(Vector.load("v").opposite.directions, expected.opposite.directions)
