"""The bias controls inside transformers' `generate`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor

from tiltlm.hosts.bias import HostedBias, bias_controls
from tiltlm_engine.base.fields import Flag, OneOrMore, Phrase, check, refuse
from tiltlm_engine.controls.bias import BiasState
from tiltlm_engine.controls.builtin import Control

__all__ = ["SteeringProcessor"]
ROUNDING = 1e-3


class SteeringProcessor(LogitsProcessor):
    """`model.generate(**inputs, logits_processor=[SteeringProcessor(tokenizer, [NIWF()])])`"""

    def __init__(
        self,
        tokenizer: Any,
        controls: Sequence[Control],
        *,
        prompts: str | Sequence[str] | None = None,
        chat: bool | None = None,
    ) -> None:
        """`prompts` are the texts that `corpus="prompt"` counts on; an encoder's never reach a processor.

        With `chat`, the once rule counts only the output. By default that holds where a prompt has special tokens.
        """
        self._controls = bias_controls(controls)
        self._prompts = check("prompts", prompts or (), OneOrMore[Phrase])
        self._chat = None if chat is None else check("chat", chat, Flag)
        self._bias = HostedBias(tokenizer, allow_paths=True)
        self._bias.start([control for control in self._controls if not control.reads_prompt], ())  # to fail early
        self._states: dict[tuple[int, ...], BiasState] = {}  # the last call's, by the prompt's place and the tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        sources = len(self._prompts) or 1
        if len(input_ids) % sources:
            refuse("prompts", f"one text for each input of this batch of {len(input_ids)} rows", self._prompts)
        # Beams change places between steps, so a row is known by its tokens.
        keys = [(row * sources // len(input_ids), *ids) for row, ids in enumerate(input_ids.tolist())]
        going_on = all(key[:-1] in self._states for key in keys)
        self._states = {key: self._next(key) if going_on else self._first(key) for key in set(keys)}
        biased = self._bias.add_(scores.clone(), {row: self._states[key] for row, key in enumerate(keys)})
        # Beam search hands over log-probabilities, and ranks by their sums: they must stay log-probabilities.
        return biased.log_softmax(1).where(scores.logsumexp(1, keepdim=True) < ROUNDING, biased)

    def _first(self, key: tuple[int, ...]) -> BiasState:
        return self._bias.start(self._controls, key[1:], self._chat, self._prompts[key[0]] if self._prompts else None)

    def _next(self, key: tuple[int, ...]) -> BiasState:
        state = self._states[key[:-1]].copy()
        state.add(key[-1])
        return state
