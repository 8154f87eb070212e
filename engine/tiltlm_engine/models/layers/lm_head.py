"""The LM head, and the logits that it returns."""

from dataclasses import dataclass

from torch import Tensor

from tiltlm_engine.models.layers.linear import Linear
from tiltlm_kernels.layers.torch_ops import softcap


@dataclass(frozen=True)
class Logits:
    values: Tensor  # [B, padded vocabulary]; a centred LM head shifts each row by a constant, which changes no softmax
    shift: tuple[Tensor, Tensor] | None = None  # the hidden states and the mean row, whose products are those constants

    def select(self, rows: slice | Tensor) -> "Logits":
        return Logits(self.values[rows], self.shift and (self.shift[0][rows], self.shift[1]))

    def unshifted(self) -> Tensor:
        """The true logits in float32: adds back each row's constant, if the LM head took one off for precision."""
        return self.values + self.shift[0].float() @ self.shift[1][:, None] if self.shift else self.values.float()


@dataclass
class LMHead:
    projection: Linear  # its outputs past `vocab_size` are padding, with a bias of -inf
    vocab_size: int
    mean: Tensor | None  # [H]: the mean row, if that was subtracted from the weight
    softcap: float
    plain_weight: Tensor | None  # an unpacked float32 weight that exists anyway, and spares `backward` a copy
    probe: Tensor | None = None  # [vocab_size]: if set, receives each call's first row, even from inside a graph

    def __call__(self, hidden_states: Tensor) -> Logits:
        """The LM head. Any `mean` row was taken off its weight for precision, so `Logits` gets a way to add it back."""
        values, mean = self.projection(hidden_states), self.mean
        if self.softcap:
            values[:, : self.vocab_size] = softcap(values[:, : self.vocab_size].float(), self.softcap)
        if self.probe is not None:  # a buffer from which warm-up checks read the logits, even those of a CUDA graph
            self.probe.copy_(values[0, : self.vocab_size])
        return Logits(values, None if mean is None else (hidden_states, mean))

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        """The hidden states' gradient. Each row of `grad` must sum to 0, as it does after a softmax."""
        if self.softcap:
            grad = grad * (1 - (logits.float() / self.softcap).square()).clamp_(min=0)  # clamped for the -inf padding
        return self._times_weight(grad)

    def expected_embedding(self, probs: Tensor) -> Tensor:
        """The probability-weighted average of the LM head's rows: probs @ weight, for rows of probs that sum to 1."""
        expected = self._times_weight(probs)
        return expected if self.mean is None else expected.add_(self.mean)  # the stored weight lacks its mean row

    def _times_weight(self, x: Tensor) -> Tensor:
        """x [B, vocabulary] @ the LM head's weight, from the unpacked weight if there is one, to spare a transpose."""
        return self.projection.backward(x) if self.plain_weight is None else x[:, : self.vocab_size] @ self.plain_weight
