"""`QuantisedWeight`: weights of 8, 6 or 4 bits, in one layout that every backend's matmul reads.

Each output has a scale for each group of 32 to 256 inputs. In 8 bits a weight is `scale * value`. In fewer it is
`scale * (value - zero_point)`. Values lie in blocks of 32 inputs and panels of 32 outputs, and both dimensions are
padded with zeros. Triton takes 8 and 4 bits, in groups of 32.

A weight for the C matmul, which rounds x to 8 bits too, is also smoothed and rotated, as in SmoothQuant and QuaRot.
Its values multiply `hadamard(x * input_scales)`, in which no input stands out, so its groups can be larger.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tiltlm_kernels import native

BLOCK, PANEL = 32, 32  # inputs, and outputs


def zero_point_steps(bits: int) -> int:
    """A zero point fills a byte, so it is stored in this many steps for each value."""
    return 256 >> bits


@dataclass(frozen=True)
class QuantisedWeight:
    # [panels, blocks, bits, PANEL, 4]: each output's values for four inputs lie side by side, in int8. In fewer bits it
    # is uint8. A block's first 4 * bits inputs are then in the low bits, and the rest in the high ones, lowest first.
    values: Tensor
    scales: Tensor  # [panels, groups, PANEL] bfloat16
    zero_points: Tensor | None  # the same shape in uint8; None in 8 bits
    outputs: int
    inputs: int
    backend: str  # of its matmuls
    input_scales: Tensor | None = None  # [blocks * BLOCK] float32, if the weight is rotated
    transposed: bool = False  # a view: `outputs` and `inputs` are swapped, and the tensors are as they were stored

    @property
    def bits(self) -> int:
        return self.values.shape[2]

    @property
    def group_size(self) -> int:
        return BLOCK * self.values.shape[1] // self.scales.shape[1]

    @property
    def T(self) -> "QuantisedWeight":
        return replace(self, outputs=self.inputs, inputs=self.outputs, transposed=not self.transposed)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its tensors, by the name of their field."""
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}


def runs_in_c(x: Tensor) -> bool:
    """Whether the torch backend multiplies these inputs in C, which rounds them to 8 bits."""
    return native.supports(x) or (native.QUANTISED_LIBRARY is not None and x.is_cpu and x.dtype != torch.float16)
