"""`lift` beside a vector, which acts inside the model."""

import pytest
import torch

import tiny
from tiltlm import LogitBias, RequestError, Steer
from vector_hooks import blocks, hooked

STEER = Steer(tiny.vector())


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("controls", [[STEER], [STEER, Steer(tiny.vector(1), mode="ablate")]])
def test_vectors_alone_are_refused(controls, family):
    with pytest.raises(RequestError, match="Steer") as caught:
        tiny.engine(family).generate("The lake", controls=controls, lift=True)
    assert caught.value.field == "lift"


def test_a_vector_of_no_strength_lifts_nothing():
    [done] = tiny.engine().generate("The lake", controls=[Steer(tiny.vector(), 0)], lift=True, max_tokens=3, seed=0)
    assert done.token_lifts == pytest.approx([0, 0, 0], abs=1e-5) and not done.warnings


@torch.no_grad()
def test_another_controls_lift_is_measured_from_the_steered_model():
    model, prompt, bias = tiny.model(), tiny.random_prompt(5), torch.zeros(len(tiny.tokenizer()))
    bias[7] = 5
    [done] = tiny.on("cpu", model).generate(prompt, controls=[STEER, LogitBias({7: 5})], lift=True, seed=0)
    with hooked(blocks(model), [STEER], len(prompt)):
        logits = model(torch.tensor([prompt + done.token_ids])).logits[0, len(prompt) - 1 : -1]
    lifts = (logits + bias).log_softmax(1) - logits.log_softmax(1)
    assert done.token_lifts == pytest.approx(lifts[range(len(lifts)), done.token_ids].tolist(), abs=1e-3)
    assert "lift leaves out Steer" in done.warnings[0]
