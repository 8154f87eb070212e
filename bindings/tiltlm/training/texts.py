"""The tokenised texts that a vector is fitted and scaled on: users' texts and replies, and the model's own."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiltlm.batch.tasks import row_seed
from tiltlm.engine import Engine, core_of, generate_all
from tiltlm.training.contrast import TextOrChat
from tiltlm.training.frozen_model import TokenisedText
from tiltlm.training.synthetic_data import OPENINGS
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Text, check
from tiltlm_engine.chat.template import has_chat
from tiltlm_engine.requests.request import Request

CHUNK_TOKENS = 64  # a longer text is split into chunks
MAX_REPLY_TOKENS = 256  # the rest of a longer reply is not read
MAX_TEXTS = 20_000  # a larger set is subsampled at random
QUESTIONS = "Tell me about {}.", "What do you think of {}?", "Describe {}.", "Write a few words on {}."
SUBJECTS = (
    *("the sea", "cooking", "your week", "big cities", "learning to swim", "the moon", "old maps", "rainy days"),
    *("chess", "long walks", "breakfast", "neighbours", "trees", "the news", "music lessons", "moving house"),
    *("libraries", "birthdays", "computers", "farming", "holidays", "painting", "cats", "saving money"),
)
GENERATED_TOKENS = 32  # the length of a text that the model generates
NUM_CALIBRATION_TEXTS = 16  # on which a vector is scaled
PSEUDO_COUNT = 5  # added to each token's count, so that a rare token weighs little


def select_texts(
    engine: Engine, toward: Sequence[TextOrChat], away: Sequence[TextOrChat], limit: int, seed: int
) -> list[list[TokenisedText]]:
    """Returns up to `limit` texts of each set, to fit by likelihood. Pairs stay in order unless there are more."""
    sides = {"toward": toward, "away": away}
    kept = (sorted(random.Random(seed).sample(range(len(x)), min(MAX_TEXTS, len(x)))) for x in sides.values())
    pools = [
        [text for i in indices for text in _tokenise(engine, name, i, side[i])]
        for (name, side), indices in zip(sides.items(), kept, strict=True)
    ]
    for name, pool in zip(sides, pools, strict=True):
        if not pool:
            raise TiltError(f"{name} has no text of two tokens or more; give whole sentences")
    if set(pools[0]) == set(pools[1]):
        raise TiltError("toward and away hold the same texts")
    pools = [most_distinctive(x, y, limit) if len(x) > limit else x for x, y in (pools, pools[::-1])]
    # A side's end is learned only where brevity is the attribute. Otherwise replies would take the examples' length.
    lengths = [sum(text.num_predicted for text in pool) / len(pool) for pool in pools]
    if has_chat(engine.tokenizer) and min(lengths) < max(lengths) / 2:
        shorter = lengths.index(min(lengths))
        if all(isinstance(text, list | tuple) for text in (toward, away)[shorter]):
            end = _end_of_turn(engine)
            pools[shorter] = [text._replace(ids=(*text.ids, *end)) for text in pools[shorter]]
    return pools


def _tokenise(engine: Engine, name: str, index: int, text: TextOrChat) -> list[TokenisedText]:
    if not isinstance(text, list | tuple):
        return _chunk_text(engine, check(name, text, Text).strip())
    last = text[-1] if text[1:] and isinstance(text[-1], Mapping) else {}
    if last.get("role") != "assistant" or not isinstance(reply := last.get("content"), str) or not reply.strip():
        raise TiltError(f"text {index + 1} of {name} is a chat, so it must end with the assistant's reply to a turn")
    try:
        prompt = core_of(engine).prepare(Request(messages=text[:-1], reasoning_effort="none", max_tokens=1))
    except RequestError as error:
        raise TiltError(f"text {index + 1} of {name}: {error}") from None
    ids, room = prompt.prompt_ids, min(MAX_REPLY_TOKENS, core_of(engine).positions - len(prompt.prompt_ids))
    reply_ids = engine.tokenizer.encode(reply.strip(), add_special_tokens=False, verbose=False)[:room]
    return [TokenisedText((*ids, *reply_ids), len(ids), tuple(prompt.encoder_ids))]


def _end_of_turn(engine: Engine) -> list[int]:
    """Returns the stop token with which the chat template ends a reply, or nothing if it has none."""
    core = core_of(engine)
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    once, twice = (core.prepare(Request(messages=x, max_tokens=1)).prompt_ids for x in (turns[:1], turns))
    return [token for token in twice[len(once) - 1 :] if token in core.generation.eos][:1]


def _chunk_text(engine: Engine, text: str) -> list[TokenisedText]:
    """Tokenises a text into short chunks, each after BOS. Steering skips BOS, whose hidden state is an outlier."""
    core, chunks, encoder_ids = core_of(engine), [], tuple[int, ...]()
    start = core.vocabulary.with_bos([])
    if core.generation.decoder_start is not None:  # the decoder writes each chunk for an empty input
        encoder_ids = tuple(core.vocabulary.encode_prompt("") or start)
        start = [core.generation.decoder_start, *start[: core.generation.num_forced_bos]]
    size = min(CHUNK_TOKENS, core.positions - len(start))
    ids = engine.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    for chunk in (ids[first : first + size] for first in range(0, len(ids) - 1, size)):
        prefix = [] if chunk[:1] == start else start
        chunks.append(TokenisedText((*prefix, *chunk), len(prefix) + 1, encoder_ids))
    return chunks


def calibration_texts(engine: Engine, seed: int) -> list[TokenisedText]:
    """Samples the unsteered texts on which a vector is scaled. A chat model generates half of them as replies."""
    requests = [Request(opening, add_bos=True) for opening in OPENINGS[:NUM_CALIBRATION_TEXTS]]
    if has_chat(engine.tokenizer):
        half = NUM_CALIBRATION_TEXTS // 2
        requests[half:] = [_chat_request(QUESTIONS[0].format(subject)) for subject in SUBJECTS[:half]]
    return _generate_texts(engine, requests, requests, seed, lambda: None)


def instructed_replies(
    engine: Engine, instructions: Sequence[str], seed: int, counter: Callable[[str, int], Callable[[], object]]
) -> list[list[TokenisedText]]:
    """Samples replies under each instruction, then strips it from their prompts, so a vector learns to replace it."""
    if not has_chat(engine.tokenizer):
        raise TiltError("instructions need a chat model, and this one has no chat template; give two sets of texts")
    questions = list(itertools.starmap(str.format, itertools.product(QUESTIONS, SUBJECTS)))
    advance, bare = counter("writing", len(instructions) * len(questions)), list(map(_chat_request, questions))
    instructed = (
        [_chat_request(f"{question} {instruction}") for question in questions] for instruction in instructions
    )
    return [_generate_texts(engine, requests, bare, seed, advance) for requests in instructed]


def _chat_request(text: str) -> Request:
    return Request(messages=[{"role": "user", "content": text}], reasoning_effort="none")


def _generate_texts(
    engine: Engine, requests: Sequence[Request], contexts: Sequence[Request], seed: int, advance: Callable[[], object]
) -> list[TokenisedText]:
    """Samples an output for each request, and returns it after the prompt of the matching request in `contexts`."""
    fields: dict[str, Any] = {"max_tokens": GENERATED_TOKENS, "min_tokens": GENERATED_TOKENS // 4}
    fields["temperature"] = 1.0  # an encoder-decoder would otherwise search
    seeded = (replace(request, seed=row_seed(seed, i), **fields) for i, request in enumerate(requests))
    samples = generate_all(engine, seeded, advance)
    prompts = (core_of(engine).prepare(replace(context, **fields)) for context in contexts)
    return [
        TokenisedText((*prompt.prompt_ids, *sample.token_ids), len(prompt.prompt_ids), tuple(prompt.encoder_ids))
        for prompt, sample in zip(prompts, samples, strict=True)
    ]


def most_distinctive(
    texts: Sequence[TokenisedText], others: Sequence[TokenisedText], count: int
) -> list[TokenisedText]:
    """Returns the `count` texts whose tokens have the highest log-odds against `others`. The rest add only noise."""
    ours, theirs = (Counter(token for text in side for token in text.ids[1:]) for side in (texts, others))
    fraction, prior = ours.total() / (ours.total() + theirs.total()), 2 * PSEUDO_COUNT
    odds = {x: math.log((ours[x] / fraction + prior) / (theirs[x] / (1 - fraction) + prior)) for x in ours}
    # Divided by the root of the length, which is how the sum's noise grows.
    return sorted(texts, key=lambda text: -sum(map(odds.__getitem__, text.ids[1:])) / math.sqrt(len(text.ids)))[:count]
