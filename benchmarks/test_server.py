"""The server beside the offline engine, under a mixed load, with PPLM's rows among plain ones, and with presets."""

import asyncio
import itertools
import json
import re
import statistics
import time
from collections import Counter
from pathlib import Path

import openai
import pytest

import tiny
from http_load import idle_metrics, metrics, post, serving, soak, until
from prompts import TUNING_PROMPTS
from tiltlm import Engine, Preset, Vector
from tiltlm_engine.assets.registry import packaged_folder

GPT2, CLIENTS = "openai-community/gpt2", 64
PROMPTS = (TUNING_PROMPTS * 2)[:CLIENTS]
FIELDS = {"top_k": 50, "ignore_eos": True, "controls": [{"type": "niwf"}]}
TOKENS = 64
SMOLLM2, EXAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "examples"


def count_tokens(replies):
    return sum(ids.count(b",") + 1 for _, reply in replies for ids in re.findall(rb'"token_ids":\[(\d.*?)]', reply))


async def with_sockets(port):
    bodies = ({"prompt": prompt, "stream": True, "max_tokens": TOKENS, **FIELDS} for prompt in PROMPTS)
    return count_tokens(await asyncio.gather(*(post(port, body) for body in bodies)))


async def with_openai(port):
    async def one(prompt):
        options = {"model": GPT2, "prompt": prompt, "max_tokens": TOKENS, "extra_body": FIELDS}
        chunks = await client.completions.create(stream=True, **options)
        return sum([len(chunk.choices[0].token_ids) async for chunk in chunks])

    async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
        return sum(await asyncio.gather(*map(one, PROMPTS)))


@pytest.mark.parametrize("clients", [with_sockets, with_openai])
def test_64_streams_beside_the_offline_engine(time_against, clients):
    """The clients share the server's cores."""
    engine = Engine(GPT2)
    with serving("--model", GPT2) as (_, port):

        def streamed():
            assert asyncio.run(clients(port)) == CLIENTS * TOKENS

        time_against(streamed, lambda: engine.generate(PROMPTS, max_tokens=TOKENS, **FIELDS), rounds=9)


@pytest.mark.parametrize(("model", "requests"), [("tiny", 20_000), (GPT2, 2000)])
def test_memory_levels_off(note, tmp_path, model, requests):
    """The cache is small, so that the prefix cache has soon filled it."""
    label = {"label": "positive"}
    flags = ["--model", model, "--cache-memory", "256MB"]
    if model == "tiny":
        tiny.model().save_pretrained(tmp_path / "tiny")
        tiny.tokenizer().save_pretrained(tmp_path / "tiny")
        tiny.head().save(tmp_path / "mood.safetensors")
        flags = ["--model", tmp_path / "tiny", "--cache-memory", "8MB", "--head", tmp_path / "mood.safetensors"]
        label["head"] = "mood"
    (tmp_path / "notes.txt").write_text("\n".join(TUNING_PROMPTS))
    words, outcomes, memory = sorted(set(" ".join(TUNING_PROMPTS).split())), Counter(), []
    with serving(*flags, "--corpus", tmp_path / "notes.txt") as (_, port):
        for first in range(0, requests, requests // 10):
            outcomes += soak(port, range(first, first + requests // 10), words, label, pplm_every=50)
            memory.append(round(idle_metrics(port)["process_resident_memory_bytes"] / 1e6))
        note(f"{dict(outcomes)}; cache {metrics(port)['tiltlm_cache_used_bytes']:.0f} bytes; MB each tenth: {memory}")


@pytest.mark.parametrize("share", [1, 0.5])
def test_a_plain_request_among_pplm_rows(note, share):
    async def load(port):
        pplm = {"prompt": "The lake", "n": 8, "max_tokens": 400, "ignore_eos": True}
        slow = asyncio.create_task(post(port, pplm | {"controls": [{"type": "pplm", "label": "positive"}]}))
        await asyncio.to_thread(until, lambda: metrics(port)["tiltlm_running_samples"])
        before, started = metrics(port)["tiltlm_generated_tokens_total"], time.perf_counter()
        seconds = [await plain(port) for _ in range(3)]
        steered = metrics(port)["tiltlm_generated_tokens_total"] - before - 3 * 16
        slow.cancel()
        return statistics.mean(seconds), steered / (time.perf_counter() - started)

    async def plain(port):
        started = time.perf_counter()
        await post(port, {"prompt": "The road", "ignore_eos": True})
        return time.perf_counter() - started

    with serving("--model", GPT2, "--pplm-share", share) as (_, port):
        alone = min(asyncio.run(plain(port)) for _ in range(3))
        among, rate = asyncio.run(load(port))
    note(f"16 plain tokens take {among:.2f} s ({alone:.2f} s alone); meanwhile PPLM writes {rate:.1f} tokens/s")


def steering_presets(folder):
    """Returns the controls of eight presets, whose files it writes. A vector's cost does not depend on its values."""
    sentiment = Vector.load(packaged_folder("vector") / "smollm2-135m-instruct.safetensors")
    for shift, name in enumerate(["formal", "playful", "calm"], 1):
        Vector({layer: x.roll(shift) for layer, x in sentiment.directions.items()}).save(folder / f"{name}.safetensors")

    def steer(vector, strength=1.0):
        return {"type": "steer", "vector": vector, "strength": strength}

    recipes = {"type": "ppmi", "corpus": str(EXAMPLES / "cooking.txt"), "context": ["the", "and"], "min_count": 1}
    return [
        [steer("sentiment", 0.5)],
        [steer("formal.safetensors")],
        [steer("playful.safetensors"), steer("sentiment")],
        [steer("calm.safetensors"), {"type": "logit_bias", "bias": {"17": -5}}],
        [{"type": "niwf"}],
        [{"type": "valence", "target": "positive"}],
        [recipes],
        [steer("formal.safetensors", 0.5), {"type": "niwf", "strength": 0.3}],
    ]


@pytest.mark.parametrize("rule", ["none", "ban", "constraint"])
def test_32_streams_over_8_presets_beside_an_unsteered_server(time_against, tmp_path, rule):
    """Both sides have the same system turns, prompts, sampling settings and output lengths. Each preset adds `rule`."""
    settings, flags = [], []
    for i, controls in enumerate(steering_presets(tmp_path)):
        rules = {
            "none": [],
            "ban": [{"type": "ban", "phrases": ["unfortunately", "as an AI", "apolog*", f"aisle {i}"]}],
            "constraint": [
                {
                    "type": "constraint",
                    "json_schema": {
                        "type": "object",
                        "required": [f"reply{i}"],
                        "properties": {f"reply{i}": {"type": "string", "minLength": 2000}},
                    },
                }
            ],
        }
        settings.append({"system": f"You answer for shop number {i}. Be brief.", "temperature": 0.6 + i / 20})
        (path := tmp_path / f"shop{i}.json").write_text(json.dumps(settings[i] | {"controls": controls + rules[rule]}))
        flags += ["--preset", path]
    salts = itertools.count()  # so that no round finds its prompts cached by an earlier one

    async def chat(port, steered):
        bodies, fields = [], {"stream": True, "max_tokens": TOKENS, "ignore_eos": True, "user": next(salts)}
        for i, prompt in enumerate(PROMPTS[:32]):
            body = {"messages": [{"role": "user", "content": prompt}], "seed": i, **fields}
            bodies.append(body | {"model": f"shop{i % 8}"} if steered else Preset(settings[i % 8]).apply(body))
        replies = await asyncio.gather(*(post(port, body, path="/v1/chat/completions") for body in bodies))
        assert count_tokens(replies) == 32 * TOKENS

    model = "--model", SMOLLM2, "--weights", "int8"
    with serving(*model) as (_, plain), serving(*model, *flags) as (_, port):
        time_against(lambda: asyncio.run(chat(port, True)), lambda: asyncio.run(chat(plain, False)), rounds=9)
        assert len({metrics(x)["tiltlm_prompt_tokens_total"] for x in (plain, port)}) == 1
