"""Which layers have a window, for settings that contradict each other, against transformers."""

import pytest
import torch

import tiny
from tiltlm import Engine

MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SWITCHED = [
    ("smollm3", MIXED | {"use_sliding_window": False}),
    ("smollm3", MIXED | {"use_sliding_window": True}),
    ("smollm3", {"sliding_window": 5, "use_sliding_window": False}),
    ("smollm3", {"sliding_window": 5, "use_sliding_window": True, "no_rope_layer_interval": 2}),
    *((family, MIXED | {"use_sliding_window": True}) for family in ("qwen2", "qwen3")),
    *((family, {"sliding_window": 5, "max_window_layers": 0}) for family in ("qwen2", "qwen3")),
    *((family, MIXED | {"use_sliding_window": False}) for family in ("gemma2", "gemma3_text", "phi3")),
    ("mistral", {"sliding_window": 5, "use_sliding_window": False}),
    ("mistral", {"sliding_window": None}),
    *((family, MIXED) for family in ("llama", "granite", "olmo2", "gpt_neox", "gpt2")),
]


@torch.no_grad()
@pytest.mark.parametrize(("family", "settings"), SWITCHED)
def test_a_long_prompt_scores_as_in_transformers(family, settings):
    model, prompt = tiny.model(family, intermediate_size=48, **settings), tiny.random_prompt(30)
    engine = Engine.from_model(model, tiny.tokenizer())
    [sample] = engine.generate(prompt, max_tokens=5, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    ids = torch.tensor([prompt + sample.token_ids])
    right = model(ids, use_cache=False).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    assert engine.fast_path
    assert sample.prompt_logprobs[1:] + sample.token_logprobs == pytest.approx(right.tolist(), abs=3e-4)
