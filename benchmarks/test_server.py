"""The server beside the offline engine, under a long mixed load, and with PPLM's rows among plain ones."""

import asyncio
import re
import statistics
import time
from collections import Counter

import openai
import pytest

import tiny
from http_load import idle_metrics, metrics, post, serving, soak, until
from prompts import TUNING_PROMPTS
from tiltlm import Engine

GPT2, CLIENTS = "openai-community/gpt2", 64
PROMPTS = (TUNING_PROMPTS * 2)[:CLIENTS]
FIELDS = {"top_k": 50, "ignore_eos": True, "controls": [{"type": "niwf"}]}
TOKENS = 64


async def with_sockets(port):
    bodies = ({"prompt": prompt, "stream": True, "max_tokens": TOKENS, **FIELDS} for prompt in PROMPTS)
    replies = await asyncio.gather(*(post(port, body) for body in bodies))
    return sum(ids.count(b",") + 1 for _, reply in replies for ids in re.findall(rb'"token_ids":\[(.*?)]', reply))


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
