"""How a bias fades as the text gains what it is for, and turns round for a few tokens after certain words."""

from dataclasses import dataclass

import numpy as np

from tiltlm_kernels.bias_state import advanced, factor


@dataclass(frozen=True, eq=False)
class Fading:
    """By token, in float32. Calling it starts one text's fade."""

    gains: np.ndarray
    kinds: np.ndarray

    def __call__(self) -> "Fade":
        return Fade(self)


class Fade:
    """One text's factor on the bias, on the host. The sampler keeps the same two numbers on the device."""

    def __init__(self, fading: Fading) -> None:
        self._fading = fading
        self.gained, self.turned = np.float64(0), np.float64(0)  # the second: tokens for which a turn still holds

    def add(self, token: int) -> None:
        if token < len(self._fading.gains):  # a host's model may draw from its padding
            gain, kind = self._fading.gains[token], self._fading.kinds[token]
            self.gained, self.turned = advanced(self.gained, self.turned, gain, kind)

    @property
    def factor(self) -> float:
        return float(factor(self.gained, self.turned))
