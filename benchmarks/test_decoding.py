"""Steered GPT-2 beside transformers' `generate`, with the same bias and precision."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prompts import SPECIFICITY_PROMPTS
from tiltlm import NIWF, Engine, Request, Scope
from tiltlm_engine.vocabulary import Vocabulary

MODEL, TOKENS = "openai-community/gpt2", 32


@pytest.fixture(scope="module")
def engine():
    with Engine(MODEL) as engine:
        yield engine


@pytest.mark.parametrize("rows", [1, 32])
def test_steered_gpt2(beside, engine, rows):
    prompts = [prompt for prompt, _ in SPECIFICITY_PROMPTS * 2][:rows]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=engine.dtype).to(engine.device)
    control = NIWF(once=False)
    bias = control.bias_row(Scope(Vocabulary(tokenizer), None)).to(engine.device)
    lengths = {"max_tokens": TOKENS, "min_tokens": TOKENS}
    requests = [Request(prompt, controls=[control], seed=seed, **lengths) for seed, prompt in enumerate(prompts)]

    @torch.inference_mode()
    def transformers_generate():
        ids = model.generate(
            **tokenizer(prompts, padding=True, return_tensors="pt").to(engine.device),
            logits_processor=[lambda _, scores: scores.add_(bias)],  # its cheapest form: one dense add
            do_sample=True,
            top_k=50,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )
        return tokenizer.batch_decode(ids)

    def ours():
        assert sum(len(completion.token_ids) for completion in engine.generate(requests)) == rows * TOKENS

    beside(ours, transformers_generate, rounds=5)


def test_a_long_row_among_short_ones(beside, engine):
    """Time follows the tokens held: together, the rows should take no longer than in two batches."""
    settings = {"max_tokens": 16, "ignore_eos": True, "seed": 0}
    long, short = [Request(list(range(900)), **settings)], [Request([row] * 10, **settings) for row in range(63)]
    beside(lambda: engine.generate(long + short), lambda: engine.generate(long) + engine.generate(short), rounds=3)
