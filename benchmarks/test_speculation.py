"""Speculative decoding beside plain decoding: rewriting a paragraph, writing freely, and 32 rows.

The paragraphs were written for this benchmark. The proposer's constants were chosen on others.
"""

import dataclasses
import time

import numpy as np
import pytest

from tiltlm import NIWF, Engine, Request
from tiltlm.engine import core_of

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PRECISIONS = {"float32": {"dtype": "float32"}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"weights": "int8"}}
COPIED_RUN = 4  # tokens. A shorter run in common with the prompt does not count as a copy
PARAGRAPHS = [
    (
        "formal",
        "Sorry I missed the meeting this morning. My train got stuck outside the station for nearly an hour and my "
        "phone had no signal. I've read the notes and I'm fine with the new deadline, but I think we need another "
        "person on the testing. Can we talk about it tomorrow?",
    ),
    (
        "friendly",
        "Residents must not leave bicycles in the hallway. Any bicycle found there after the first of June will be "
        "removed and stored in the basement, and the owner will be charged twenty pounds for its return. Keys to the "
        "bicycle shed are available from the caretaker between nine and five.",
    ),
    (
        "polite",
        "You sent us the wrong parts again. We ordered forty steel brackets and got a box of plastic hinges. This is "
        "the third mistake since January, and our customers are sick of waiting. Send the right parts by Monday or we "
        "will find another supplier.",
    ),
    (
        "casual",
        "The library will extend its opening hours during the examination period. From the tenth of April, the reading "
        "rooms will remain open until midnight on weekdays. Students are required to present their cards at the "
        "entrance after eight o'clock. Food is not permitted on the upper floors.",
    ),
    (
        "enthusiastic",
        "The new version of the app is available today. It starts faster, uses less battery, and lets you share a "
        "shopping list with your family. We have also fixed the problem that made some reminders arrive late. You can "
        "update it from the settings page.",
    ),
    (
        "confident",
        "I think I might be a reasonable fit for this job. I have worked in a bakery for about four years, and I "
        "sometimes look after the morning shift. I am not sure that I know much about ordering stock, but I could "
        "probably learn. Perhaps we could speak next week, if you have time.",
    ),
]
TOPICS = [
    "Tell a story about a fox who finds a key.",
    "What makes a good teacher?",
    "Describe a market in the early morning.",
    "How do tides work?",
]


def chat(text, seed, **fields):
    return Request(messages=[{"role": "user", "content": text}], seed=seed, **{"max_tokens": 120} | fields)


def rewrites(tone=None, instruction="", **fields):
    """A request for each paragraph: in this tone, or else in the one that is furthest from its own."""
    tasks = (f"Rewrite this paragraph in a {tone or far} tone.{instruction}\n\n{text}" for far, text in PARAGRAPHS)
    return [chat(task, seed, **{"temperature": 0} | fields) for seed, task in enumerate(tasks)]


def one_at_a_time(requests):
    return [[request] for request in requests]


CASES = {  # each is a list of batches
    **{tone: one_at_a_time(rewrites(tone)) for tone in ("formal", "friendly", "cheerful")},
    "furthest": one_at_a_time(rewrites()),
    "light": one_at_a_time(rewrites(instruction=" Change as few words as you can.")),
    "sampled": one_at_a_time(rewrites("formal", temperature=0.7)),
    "steered": one_at_a_time(rewrites("formal", controls=[NIWF()])),
    "free": one_at_a_time(chat(topic, seed, max_tokens=80) for seed, topic in enumerate(TOPICS)),
    "crowd": [[dataclasses.replace(rewrites(temperature=0.7, max_tokens=24)[i % 6], seed=i) for i in range(32)]] * 2,
}


@pytest.fixture(scope="module", params=PRECISIONS)
def engines(request):
    """With speculation and without. They share the weights, since two copies may lie in memory of different speeds."""
    ours, plain = (Engine(MODEL, speculate=x, **PRECISIONS[request.param]) for x in (True, False))
    core_of(plain).runner.model = core_of(ours).runner.model
    core_of(plain).restart()
    with ours, plain:
        for engine in (ours, plain):
            engine.generate(chat("Count from 1 to 5, three times.", 0, max_tokens=24, controls=[NIWF()]))
        yield ours, plain


class Run:
    """One engine's run of a batch, which is timed a step at a time."""

    def __init__(self, engine, requests):
        core_of(engine).reset_prefix_cache()
        self.engine, self.completions = engine, dict.fromkeys(map(engine.submit, requests))
        self.num_tokens, self.seconds = 0, np.zeros(2)  # with the prefill, and after the first token

    def step(self):
        started = time.perf_counter()
        chunks = self.engine.step()
        self.seconds += (time.perf_counter() - started) * np.array([1, self.num_tokens > 0])
        self.num_tokens += len(chunks)
        self.completions |= {x.handle: x.completion for x in chunks if x.completion}


def run_in_turns(engines, requests):
    """Always steps the engine that is behind, so that both meet the same noise."""
    runs = [Run(engine, requests) for engine in engines]
    while unfinished := [run for run in runs if run.engine.has_work]:
        min(unfinished, key=lambda run: (run.num_tokens, run.seconds[0])).step()
    return runs


def count_copied(prompt_ids, token_ids):
    """The tokens that lie in a run of `COPIED_RUN` which the prompt has too."""
    runs = {tuple(prompt_ids[i : i + COPIED_RUN]) for i in range(len(prompt_ids))}
    starts = [i for i in range(len(token_ids)) if tuple(token_ids[i : i + COPIED_RUN]) in runs]
    return len({start + offset for start in starts for offset in range(COPIED_RUN)})


@pytest.mark.parametrize("case", CASES)
def test_beside_plain_decoding(engines, note, case):
    before, seconds, tokens, copied = engines[0].stats(), np.zeros((2, 2)), 0, 0
    for requests in CASES[case]:
        ours, plain = run_in_turns(engines, requests)
        seconds += ours.seconds, plain.seconds
        for request, actual, expected in zip(
            requests, ours.completions.values(), plain.completions.values(), strict=True
        ):
            assert actual.token_ids == expected.token_ids or engines[0].device.type != "cpu"
            tokens += len(actual.token_ids)
            copied += count_copied(core_of(engines[0]).prepare(request).prompt_ids, actual.token_ids)
        print(repr(actual.text))
    (whole, decoding), after = seconds[1] / seconds[0], engines[0].stats()
    drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
    note(
        f"{seconds[0, 0]:.2f} s against {seconds[1, 0]:.2f} s: {whole:.2f} times as fast, and {decoding:.2f} after the "
        f"first token; {tokens} tokens, {copied / tokens:.0%} of them copied; {accepted} accepted of {drafted} drafted"
    )
