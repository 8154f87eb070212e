"""The fused draw beside other samplers."""

import pytest
import torch

import draws
from tiltlm_engine.base.config import choose_device

ROWS, VOCAB, DEVICE = 64, 50_257, choose_device(None)


@pytest.mark.parametrize("peer", [draws.eager_chain, draws.topk_first, draws.vllm, draws.flashinfer])
@torch.inference_mode()
def test_draw(beside, peer):
    if peer in (draws.vllm, draws.flashinfer):
        pytest.importorskip(peer.__name__)
    if peer is draws.flashinfer and DEVICE.type != "cuda":
        pytest.skip("needs a CUDA GPU")
    logits, bias = draws.inputs(ROWS, VOCAB, torch.float32, DEVICE)
    ours, theirs = draws.fused(logits, bias), peer(logits, bias)
    best = (logits + bias).topk(draws.TOP_K).indices
    assert all((draw().view(-1, 1) == best).any(1).all() for draw in (ours, theirs))
    beside(ours, theirs, rounds=9, iterations=5)
