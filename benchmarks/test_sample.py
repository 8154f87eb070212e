"""The fused draw beside transformers' processors and `multinomial`."""

import pytest
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper

from tiltlm_kernels import sample

ROWS, VOCAB = 64, 50_257


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@torch.inference_mode()
def test_draw(beside, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)
    logits, bias = torch.randn(ROWS, VOCAB, device=device) * 3, torch.rand(VOCAB, device=device) * 5
    processors = LogitsProcessorList([TemperatureLogitsWarper(0.8), TopKLogitsWarper(50)])
    beside(
        lambda: sample(logits, torch.rand(ROWS, device=device), bias=bias, temperature=0.8, top_k=50),
        lambda: torch.multinomial(processors(None, logits + bias).softmax(1), 1),
        rounds=15,
        iterations=10,
    )
