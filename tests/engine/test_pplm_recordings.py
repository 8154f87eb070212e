"""PPLM against ten greedy runs of the original program."""

import json
import os
from pathlib import Path

import pytest
import torch

from tiltlm import PPLM, Engine, Request

FOLDER = Path(__file__).parents[1] / "recorded"
RECORDINGS = [json.loads(line) for line in (FOLDER / "pplm.jsonl").read_text().splitlines()]
FIELD_NAMES = {
    "stepsize": "step_size",
    "num_iterations": "iterations",
    "window_length": "window",
    "horizon_length": "horizon",
}
ORIGINAL_HEAD = os.environ.get("PPLM_SST_HEAD")
needs_original_head = pytest.mark.skipif(
    not ORIGINAL_HEAD, reason="set PPLM_SST_HEAD to the path of uber-research/PPLM's SST_classifier_head.pt"
)


def make_request(recording):
    settings = {FIELD_NAMES.get(name, name): value for name, value in recording["settings"].items()}
    temperature, head = settings.pop("temperature"), recording["head"]
    del settings["top_k"]
    control = PPLM(
        head=head and (ORIGINAL_HEAD if head.endswith(".pt") else FOLDER / head),
        label=recording["class_index"],
        token_ids=recording["bag_ids"],
        window_side="oldest",
        **settings,
    )
    steps = len(recording["token_ids"])
    return Request(
        recording["prompt"], controls=[control], temperature=temperature, top_k=1, logprobs=20, max_tokens=steps
    )


def max_prob_errors(recording, completion):
    """Asserts the recorded tokens. Returns the largest error in a probability on the first step, and on later ones."""
    assert (completion.token_ids, completion.text) == (recording["token_ids"], recording["text"])
    errors = []
    for step, top_logprobs in zip(recording["steps"], completion.logprobs, strict=True):
        probs = torch.tensor([dict(top_logprobs)[token] for token in step["top_ids"]]).softmax(0)
        errors.append(float((probs - torch.tensor(step["top_probs"])).abs().max()))
    return errors[0], max(errors[1:])


@pytest.mark.checkpoint
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("model", ["gpt2", pytest.param("gpt2-medium", marks=needs_original_head)])
def test_pplm_matches_the_recordings_batched_and_unbatched(model, device):
    recordings = [recording for recording in RECORDINGS if recording["model"] == f"openai-community/{model}"]
    requests = [make_request(recording) for recording in recordings]
    with Engine(recordings[0]["model"], dtype="float32", device=device) as engine:
        together, alone = engine.generate(requests), [engine.generate(request)[0] for request in requests]
    for recording, completion in zip(recordings * 2, together + alone, strict=True):
        first, later = max_prob_errors(recording, completion)
        print(f"{recording['prompt']}: {first:.1e} on the first step, {later:.1e} later")
        assert first < 1e-3 and later < (5e-2 if recording["settings"]["num_iterations"] == 10 else 1e-3)
