"""Speculative decoding beside plain decoding: rewriting a paragraph, writing freely, and 32 rows.

The paragraphs were written for this benchmark. The proposer's constants were chosen on others.
"""

import dataclasses
import time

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
def engine(request):
    """One engine serves both sides, since two copies of the weights may lie in memory of different speeds."""
    with Engine(MODEL, **PRECISIONS[request.param]) as engine:
        engine.generate(chat("Count from 1 to 5, three times.", 0, max_tokens=24, controls=[NIWF()]))
        yield engine


def run(engine, requests, speculator):
    """Returns the completions, and the seconds with the prefill and without."""
    core, completions, first_token = core_of(engine), {}, None
    core.scheduler.speculator = speculator
    core.reset_prefix_cache()
    started = time.perf_counter()
    for request in requests:
        engine.submit(request)
    while engine.has_work:
        chunks = engine.step()
        first_token = first_token or (chunks and time.perf_counter())
        completions |= {x.handle: x.completion for x in chunks if x.completion}
    ended = time.perf_counter()
    return [completions[handle] for handle in sorted(completions)], ended - started, ended - first_token


def count_copied(prompt_ids, token_ids):
    """The tokens that lie in a run of `COPIED_RUN` which the prompt has too."""
    runs = {tuple(prompt_ids[i : i + COPIED_RUN]) for i in range(len(prompt_ids))}
    starts = [i for i in range(len(token_ids)) if tuple(token_ids[i : i + COPIED_RUN]) in runs]
    return len({start + offset for start in starts for offset in range(COPIED_RUN)})


@pytest.mark.parametrize("case", CASES)
def test_beside_plain_decoding(engine, note, case):
    core, before, speculator = core_of(engine), engine.stats(), core_of(engine).scheduler.speculator
    seconds, tokens, copied, num_same = {True: [0, 0], False: [0, 0]}, 0, 0, 0
    for number, requests in enumerate(CASES[case]):
        outputs = {}
        for speculates in (True, False) if number % 2 else (False, True):
            outputs[speculates], *times = run(engine, requests, speculator if speculates else None)
            seconds[speculates] = [x + y for x, y in zip(seconds[speculates], times, strict=True)]
        for request, ours, plain in zip(requests, outputs[True], outputs[False], strict=True):
            tokens, num_same = tokens + len(ours.token_ids), num_same + (ours.token_ids == plain.token_ids)
            copied += count_copied(core.prepare(request).prompt_ids, ours.token_ids)
        print(repr(outputs[True][0].text))
    core.scheduler.speculator, after, num_samples = speculator, engine.stats(), sum(map(len, CASES[case]))
    whole, decoding = (plain / ours for plain, ours in zip(seconds[False], seconds[True], strict=True))
    drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
    note(
        f"{seconds[True][0]:.2f} s against {seconds[False][0]:.2f} s: {whole:.2f} times as fast, "
        f"and {decoding:.2f} after the first token; {tokens} tokens, {copied / tokens:.0%} of them copied; "
        f"{accepted} accepted of {drafted} drafted; {num_same} of {num_samples} samples the same"
    )
    assert num_same == num_samples
