"""Compares an engine's steered log-probabilities with those of transformers in float32.

What rounding costs depends on the model, so the limit is a multiple of what it costs transformers itself.
"""

import copy

import torch

from tiltlm import Steer
from tiltlm.bench.random_models import random_vector
from tiltlm.engine import core_of
from vector_hooks import decoder_layers, steering_hooks

NEW_TOKENS, TOP_LOGPROBS = 8, 20
MAX_RATIO = 2  # of the engine's error to transformers' own, at the same precision
FLOAT32_ERROR = 1e-4  # nats: from the order of sums alone
BLOCK = 32  # weights that share a scale


def generate(engine, prompts):
    """Runs the prompts as one steered batch. On a GPU, its decode steps replay a graph."""
    identity = core_of(engine).assets.identity
    steer = Steer(random_vector(identity.layers, identity.width))
    fields = {"max_tokens": NEW_TOKENS, "logprobs": TOP_LOGPROBS, "ignore_eos": True, "seed": 0}
    completions = engine.generate(prompts, controls=[steer], **fields)
    assert not any(completion.error for completion in completions), completions
    return completions


@torch.no_grad()
def compare(model, weights, prompts, completions, head_bits=8):
    """Returns the root mean square error of the completions' top log-probabilities, in nats, and its limit."""
    ours = torch.tensor([[value for _, value in top] for completion in completions for top in completion.logprobs])
    exact = _logprobs(copy.deepcopy(model).float(), prompts, completions)
    rounded = _logprobs(_round_weights(copy.deepcopy(model), weights, head_bits), prompts, completions)
    error, own_error = (float((x - exact).square().mean().sqrt()) for x in (ours, rounded))
    return {"error": error, "limit": MAX_RATIO * own_error + FLOAT32_ERROR}


def _logprobs(model, prompts, completions):
    """Returns the model's log-probabilities [tokens, TOP_LOGPROBS] of the tokens that the completions list."""
    steer, rows = Steer(random_vector(model.config.num_hidden_layers, model.config.hidden_size)), []
    model.set_experts_implementation("eager")
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt + completion.token_ids[:-1]], device=model.device)
        with steering_hooks(decoder_layers(model), [steer], len(prompt)):
            logits = model(ids, use_cache=False, logits_to_keep=NEW_TOKENS).logits[0]
        tokens = torch.tensor([[token for token, _ in top] for top in completion.logprobs])
        rows.append(logits.float().log_softmax(1).cpu().gather(1, tokens))
    return torch.cat(rows)


def _round_weights(model, weights, head_bits):
    """Rounds each matrix to the nearest of its blocks' levels, in place. The embeddings get `head_bits`."""
    for name, parameter in model.named_parameters() if weights else ():
        if parameter.ndim > 1 and parameter.shape[-1] % BLOCK == 0:
            blocks = parameter.float().unflatten(-1, (-1, BLOCK))
            low, high = blocks.aminmax(dim=-1, keepdim=True)
            bits = head_bits if ".layers." not in name else 4 if weights == "int4" else 8
            step = (high - low).clamp(min=1e-30) / (2**bits - 1)
            parameter.copy_((((blocks - low) / step).round() * step + low).flatten(-2))
    return model
