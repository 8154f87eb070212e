"""Steered decoding beside transformers, CTranslate2, its matmuls alone, and unsteered decoding."""

import dataclasses
import functools
import importlib.util

import pytest
import torch
import wordfreq

import ctranslate2_worker
import memory_worker
from gguf_files import spawn_worker
from tiltlm import NIWF, Ban, Constraint, Engine, LogitBias, Probe, Steer, Valence
from tiltlm.bench.fixed_batches import Workload
from tiltlm.bench.lower_bounds import record_step_matmuls
from tiltlm.bench.peer import transformers_timer
from tiltlm.bench.random_models import random_vector
from tiltlm.bench.timing import run_engine
from tiltlm.engine import core_of
from tiltlm_engine.models.loader.pretrained import load_model

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
cached_engine = functools.cache(functools.partial(Engine, speculate=False))  # text after random tokens often loops


def steered(engine, rows):
    return Workload(rows, controls=[NIWF()]).requests(engine)


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_beside_generate(time_against, name, rows):
    engine = cached_engine(name)
    requests, model = steered(engine, rows), load_model(name, engine.dtype).to(engine.device)
    time_against(lambda: run_engine(engine, requests), transformers_timer(model, engine, requests), rounds=5)


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_beside_its_matmuls_alone(time_against, name, rows):
    """The peer is one step's matmuls for each token, so it has no prefill."""
    engine = cached_engine(name)
    requests = Workload(rows, prompt_tokens=1, controls=[NIWF()]).requests(engine)
    matmuls = record_step_matmuls(engine, requests).replay
    time_against(
        lambda: run_engine(engine, requests), lambda: [matmuls() for _ in range(Workload.new_tokens)], rounds=5
    )


@pytest.fixture(scope="module")
def ctranslate2_int8(tmp_path_factory):
    if not importlib.util.find_spec("ctranslate2"):
        pytest.skip("needs ctranslate2")
    options = GPT2, str(tmp_path_factory.mktemp("ct2")), cached_engine(GPT2).device.type, torch.get_num_threads()
    with spawn_worker() as pool:
        pool.submit(ctranslate2_worker.load, *options).result()
        yield pool


@pytest.mark.parametrize("rows", [1, 32])
def test_beside_unsteered_ctranslate2_int8(time_against, ctranslate2_int8, rows):
    engine = cached_engine(GPT2)
    requests = steered(engine, rows)
    prompts = [engine.tokenizer.convert_ids_to_tokens(list(request.prompt)) for request in requests]
    peer = functools.partial(ctranslate2_int8.submit, ctranslate2_worker.generate, prompts, Workload.new_tokens)
    time_against(lambda: run_engine(engine, requests), lambda: peer().result(), rounds=9)


def test_64_different_biases_beside_none(time_against):
    engine = cached_engine(GPT2)
    plain = Workload(64).requests(engine)
    kinds = [
        lambda row: NIWF(strength=0.5 + row / 64),
        lambda row: LogitBias(dict.fromkeys(range(row, 50_000, 500), 2.0)),
        lambda row: Valence("positive", strength=8 + row / 8),
        lambda row: Valence("negative", strength=8 + row / 8),
    ]
    biased = [dataclasses.replace(request, controls=[kinds[row % 4](row)]) for row, request in enumerate(plain)]
    time_against(lambda: run_engine(engine, biased), lambda: run_engine(engine, plain), rounds=9)


def test_64_different_vectors_beside_none(time_against):
    engine = cached_engine(GPT2)
    plain, model = Workload(64).requests(engine), core_of(engine).assets.identity
    vectors = (random_vector(model.layers, model.width, seed) for seed in range(64))
    steered = [dataclasses.replace(x, controls=[Steer(y)]) for x, y in zip(plain, vectors, strict=True)]
    time_against(lambda: run_engine(engine, steered), lambda: run_engine(engine, plain), rounds=9)


def test_64_different_probes_and_conditional_vectors_beside_none(time_against):
    """Each row reports one probe, and has a vector that another probe turns on for about half of its tokens."""
    engine = cached_engine(GPT2)
    plain, model, steered = Workload(64).requests(engine), core_of(engine).assets.identity, []
    for row, request in enumerate(plain):
        reported, read, written = (random_vector(model.layers, model.width, 3 * row + i) for i in range(3))
        when = Probe(read, layer=row % model.layers, above=0.0)
        controls = [Probe(reported, layer=(row + 5) % model.layers), Steer(written, when=when)]
        steered.append(dataclasses.replace(request, controls=controls))
    time_against(lambda: run_engine(engine, steered), lambda: run_engine(engine, plain), rounds=9)


def test_a_long_row_among_short_ones(time_against, note):
    """Time and memory follow the tokens held: together, the rows should need little more than in two batches."""
    with spawn_worker() as together, spawn_worker() as apart:
        ways = [(together, True), (apart, False)]
        growth = [pool.submit(memory_worker.memory_growth, joined).result() for pool, joined in ways]
        runs = [lambda way=way: way[0].submit(memory_worker.run_mixed_lengths, way[1]).result() for way in ways]
        time_against(*runs, rounds=3, warm_up=False)
    note("memory above the idle engine's: {:,.0f} MB against {:,.0f} MB".format(*(size / 1e6 for size in growth)))


def test_twelve_prompts_that_share_600_tokens(time_against):
    """Each has 8 tokens of its own, and gets 4 new ones. Every round starts from an empty cache."""
    engine = cached_engine(GPT2)
    apart = Workload(12, prompt_tokens=608, new_tokens=4).requests(engine)
    sharing = [dataclasses.replace(x, prompt=apart[0].prompt[:600] + x.prompt[600:]) for x in apart]
    uncached = Engine(GPT2, dtype="float32", prefix_cache=False).generate(sharing)
    assert Engine(GPT2, dtype="float32").generate(sharing) == uncached
    time_against(lambda: run_engine(engine, sharing), lambda: run_engine(engine, apart), rounds=3)


@pytest.mark.parametrize("top_k", [50, 0])
@pytest.mark.parametrize("kind", ["schemas", "ban"])
def test_32_masked_rows_beside_free_ones(time_against, kind, top_k):
    """No schema can end within the workload's tokens, so every row needs a mask at every step."""
    engine = cached_engine(SMOL)
    free = [dataclasses.replace(request, top_k=top_k) for request in Workload(32).requests(engine)]
    item = {"name": {"type": "string"}, "price": {"type": "number"}, "colour": {"enum": ["red", "blue"]}}
    item = {"type": "object", "properties": item, "required": list(item), "additionalProperties": False}
    schemas = (Constraint(json_schema={"type": "array", "items": item, "minItems": 9 + row}) for row in range(32))
    controls = schemas if kind == "schemas" else [Ban(wordfreq.top_n_list("en", 1224)[200:])] * 32
    masked = [dataclasses.replace(x, controls=[y]) for x, y in zip(free, controls, strict=True)]
    time_against(lambda: run_engine(engine, masked), lambda: run_engine(engine, free), rounds=7)
