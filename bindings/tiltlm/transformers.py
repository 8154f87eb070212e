"""A transformers `LogitsProcessor` for the bias controls."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor

from tiltlm.adapters.bias import LogitsBiaser, parse_bias_controls
from tiltlm_engine.base.fields import Flag, OneOrMore, Phrase, check, refuse
from tiltlm_engine.controls.bias import BiasState
from tiltlm_engine.controls.builtin import Control

__all__ = ["SteeringProcessor"]
LOGSUMEXP_TOLERANCE = 1e-3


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
        """`prompts` are the texts that `corpus="prompt"` counts words in; an encoder's input never reaches a processor.

        A control with `once` stops boosting a word that has appeared: with `chat`, in the output alone, and otherwise
        in the prompt too. By default `chat` holds where a prompt has special tokens.
        """
        self._controls = parse_bias_controls(controls)
        self._prompts = check("prompts", prompts or (), OneOrMore[Phrase])
        self._chat = None if chat is None else check("chat", chat, Flag)
        self._biaser = LogitsBiaser(tokenizer, allow_paths=True)
        self._biaser.start([control for control in self._controls if not control.reads_prompt], ())  # to fail early
        self._states: dict[tuple[int, ...], BiasState] = {}  # the last call's, keyed by (prompt index, *token ids)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Returns a copy of `scores` with each row's bias added."""
        num_prompts = len(self._prompts) or 1
        if len(input_ids) % num_prompts:
            refuse("prompts", f"one text for each input of this batch of {len(input_ids)} rows", self._prompts)
        # Beams are reordered between steps, so a row is identified by its tokens.
        keys = [(row * num_prompts // len(input_ids), *ids) for row, ids in enumerate(input_ids.tolist())]
        make_state = self._extend_state if all(key[:-1] in self._states for key in keys) else self._initial_state
        self._states = {key: make_state(key) for key in set(keys)}
        biased = self._biaser.add_(scores.clone(), {row: self._states[key] for row, key in enumerate(keys)})
        # Beam search passes logprobs and ranks by their sums, so rows that were normalised are renormalised.
        return biased.log_softmax(1).where(scores.logsumexp(1, keepdim=True) < LOGSUMEXP_TOLERANCE, biased)

    def _initial_state(self, key: tuple[int, ...]) -> BiasState:
        """Returns the bias state of a row that has generated nothing. `key` is (prompt index, *token ids)."""
        text = self._prompts[key[0]] if self._prompts else None
        return self._biaser.start(self._controls, key[1:], self._chat, text)

    def _extend_state(self, key: tuple[int, ...]) -> BiasState:
        """Returns a row's bias state: the previous step's for the same prefix, copied and advanced by one token."""
        state = self._states[key[:-1]].copy()
        state.add(key[-1])
        return state
