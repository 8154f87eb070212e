"""The DRY penalty, against a search over every earlier position."""

import random

import pytest
import torch

import tiny
from tiltlm import Constraint, LogitBias, Request

BIAS = {5: 9.0, 6: 9.0, 7: 8.0, 8: 7.0}  # under which the model repeats itself


def penalties(ids, request):
    """Returns each token's penalty after `ids`."""
    ids = ids[-request.dry_penalty_last_n :] if request.dry_penalty_last_n > 0 else ids
    breaks = [any(x in tiny.tokenizer().decode([token]) for x in request.dry_sequence_breakers) for token in ids]
    result = torch.zeros(len(tiny.tokenizer()), dtype=torch.float64)
    for position, token in enumerate(ids):
        run = 0
        while run < position and ids[position - run - 1] == ids[-run - 1] and not breaks[-run - 1]:
            run += 1
        if run >= request.dry_allowed_length and not breaks[position]:
            penalty = request.dry_multiplier * request.dry_base ** (run - request.dry_allowed_length)
            result[token] = max(result[token], penalty)
    return result


def random_request(seed, **fields):
    rng = random.Random(seed)
    settings = {"dry_multiplier": rng.choice([0, 0.8, 2]), "dry_base": rng.choice([1, 1.75])}
    settings |= {"dry_allowed_length": rng.choice([1, 2, 3]), "dry_penalty_last_n": rng.choice([-1, -1, 9])}
    settings["dry_sequence_breakers"] = rng.choice([[], [tiny.tokenizer().decode([8])]])
    prompt = rng.choices(list(BIAS), k=rng.choice([1, 12, 30]))
    fields = {"max_tokens": rng.choice([8, 45]), "ignore_eos": True, "seed": seed, "top_k": 0} | settings | fields
    return Request(prompt, controls=[LogitBias(BIAS)], **fields)


def expected_logprobs(model, request, output):
    """Returns the logprobs at each position, and the sum of the penalties."""
    logits = tiny.output_logits(model, list(request.prompt), output).double()
    logits[:, list(BIAS)] += torch.tensor(list(BIAS.values()))
    taken = torch.stack([penalties([*request.prompt, *output[:i]], request) for i in range(len(output))])
    return (logits - taken).log_softmax(1), taken.sum()


@pytest.mark.parametrize(("family", "blocks"), [("gpt2", 100), ("gpt2", 6), ("opt", None)])
def test_logprobs_follow_the_formula_in_a_crowd_and_after_preemption(family, blocks):
    model, requests, total = tiny.model(family), [random_request(seed, logprobs=4) for seed in range(14)], 0
    engine = tiny.engine_on("cpu", model, max_batch=4, cache_memory=blocks and blocks * tiny.BLOCK_BYTES)
    for request, completion in zip(requests, engine.generate(requests), strict=True):
        logprobs, taken = expected_logprobs(model, request, completion.token_ids)
        total += taken
        for expected, top in zip(logprobs, completion.logprobs, strict=True):
            assert [value for _, value in top] == pytest.approx(expected[[x for x, _ in top]].tolist(), abs=1e-3)
    assert total > 50 and (blocks != 6 or engine.stats().preemptions)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("replayed", marks=[*tiny.NEEDS_INTERPRETER, pytest.mark.slow]),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
    indirect=True,
)
def test_a_graph_draws_the_likeliest_penalised_token(device):
    model = tiny.model()
    requests = [random_request(seed, max_tokens=8, temperature=0, dry_multiplier=2 * (seed > 0)) for seed in range(4)]
    for request, completion in zip(
        requests, tiny.engine_on(device, model, max_batch=2).generate(requests), strict=True
    ):
        assert completion.token_ids == expected_logprobs(model, request, completion.token_ids)[0].argmax(1).tolist()


def test_each_beam_has_its_own_runs():
    model, request = (
        tiny.model(),
        random_request(0, dry_multiplier=2, dry_allowed_length=1, num_beams=3, n=3, logprobs=0),
    )
    for completion in tiny.engine_on("cpu", model).generate(request):
        logprobs, taken = expected_logprobs(model, request, completion.token_ids)
        expected = logprobs[range(len(logprobs)), completion.token_ids].tolist()
        assert taken and completion.token_logprobs == pytest.approx(expected, abs=1e-3)


def test_a_run_that_a_constraint_demands_can_still_be_written():
    controls = [Constraint(regex="(~\\^){60}")]
    [completion] = tiny.engine().generate("A", controls=controls, dry_multiplier=5, dry_base=9, max_tokens=130)
    assert completion.text == "~^" * 60
