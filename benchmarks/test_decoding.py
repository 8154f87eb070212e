"""Steered GPT-2 beside transformers' `generate`, with the same bias and precision."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prompts import SPECIFICITY_PROMPTS
from tiltlm import NIWF, Engine, Request, Scope
from tiltlm_engine.model.linear import Linear
from tiltlm_engine.vocabulary import Vocabulary

MODEL, TOKENS = "openai-community/gpt2", 32
PROMPTS = [prompt for prompt, _ in SPECIFICITY_PROMPTS * 2][:32]
CONTROL = NIWF(once=False)


@pytest.fixture(scope="module")
def engine():
    with Engine(MODEL) as engine:
        yield engine


@pytest.fixture(scope="module")
def model(engine):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=engine.dtype).to(engine.device)


def transformers_generate(model, prompts):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    bias = CONTROL.bias_row(Scope(Vocabulary(tokenizer), None)).to(model.device)

    @torch.inference_mode()
    def run():
        ids = model.generate(
            **tokenizer(prompts, padding=True, return_tensors="pt").to(model.device),
            logits_processor=[lambda _, scores: scores.add_(bias)],  # its cheapest form: one dense add
            do_sample=True,
            top_k=50,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )
        return tokenizer.batch_decode(ids)

    return run


@pytest.mark.parametrize("rows", [1, 32])
def test_steered_gpt2(beside, engine, model, rows):
    lengths = {"max_tokens": TOKENS, "min_tokens": TOKENS}
    requests = [Request(prompt, controls=[CONTROL], seed=seed, **lengths) for seed, prompt in enumerate(PROMPTS[:rows])]

    def ours():
        assert sum(len(completion.token_ids) for completion in engine.generate(requests)) == rows * TOKENS

    beside(ours, transformers_generate(model, PROMPTS[:rows]), rounds=5)


@torch.inference_mode()
def test_matrix_products_alone(beside, engine, model):
    """The limit for 32 rows: what the engine would reach if all but its matrix products were free."""
    weights = [module.weight.T for module in model.modules() if type(module).__name__ == "Conv1D"]
    body = [(Linear(weight, None), weight.shape[1]) for weight in weights]
    head = Linear(model.lm_head.weight, None)
    steps = [sum(map(len, engine.tokenizer(PROMPTS).input_ids))] + [len(PROMPTS)] * (TOKENS - 1)
    inputs = {width: weights[0].new_ones(steps[0], width) for _, width in body}

    def products():
        for tokens in steps:
            for linear, width in body:
                linear(inputs[width][:tokens])
            head(inputs[model.config.n_embd][: len(PROMPTS)])

    beside(products, transformers_generate(model, PROMPTS), rounds=3)


def test_a_long_row_among_short_ones(beside, engine):
    """Time follows the tokens held: together, the rows should take no longer than in two batches."""
    settings = {"max_tokens": 16, "ignore_eos": True, "seed": 0}
    long, short = [Request(list(range(900)), **settings)], [Request([row] * 10, **settings) for row in range(63)]
    beside(lambda: engine.generate(long + short), lambda: engine.generate(long) + engine.generate(short), rounds=3)
