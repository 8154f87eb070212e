from dataclasses import dataclass

import torch

from tiltlm import BiasControl, StepControl, register_control


@register_control("initial")
@dataclass(frozen=True)
class Initial(BiasControl):
    """Favours words that begin with a letter."""

    letter: str

    def bias_row(self, scope):
        start = " " + self.letter.lower()
        return torch.tensor([float(text.lower().startswith(start)) for text in scope.vocabulary.texts])


@register_control("wrap_up")
@dataclass(frozen=True)
class WrapUp(StepControl):
    """Makes a full stop likelier with every token since the last one."""

    rate: float = 0.5

    def start(self, scope):
        return {"full_stop": scope.vocabulary.texts.index("."), "since": 0}

    def adjust(self, logits, rows):
        since = logits.new_tensor([row.state["since"] for row in rows])
        logits[:, rows[0].state["full_stop"]] += self.rate * since
        return logits

    def advance(self, state, token):
        return {**state, "since": 0 if token == state["full_stop"] else state["since"] + 1}
