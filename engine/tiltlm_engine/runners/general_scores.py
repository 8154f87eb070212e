"""A prompt's log-probabilities from any transformers model, without all of its logits at once."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import Any

from torch import Tensor

from tiltlm_engine.models.steering import VectorTerm
from tiltlm_engine.requests.prompt_scores import PromptScores
from tiltlm_engine.runners.hooks import VectorHooks


def score_prompt(model: Any, ids: Tensor, vectors: Sequence[VectorTerm], scores: PromptScores, vocab: int) -> None:
    """A model may scale or cap what its head gives. So each block goes through it, in place of a lone token's state."""
    head, seen = model.get_output_embeddings(), list[Tensor]()

    def keep(_module: Any, inputs: tuple[Tensor]) -> Tensor:
        seen.append(inputs[0][0])
        return inputs[0][:, :1]

    def logits(states: Tensor) -> Tensor:
        with head.register_forward_pre_hook(lambda *_: states[None]):
            return model(input_ids=ids[None, :1], use_cache=False).logits[0, :, :vocab]

    steering = closing(VectorHooks(model, [vectors], [len(ids)])) if vectors else nullcontext()
    with steering, head.register_forward_pre_hook(keep):
        model(input_ids=ids[None], attention_mask=ids.new_ones(1, len(ids)), use_cache=False)
    scores.add(0, seen[0], logits)
