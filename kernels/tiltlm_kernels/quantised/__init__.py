"""`QuantisedWeight`: 8-bit or 4-bit weights, in one layout that every backend's matmul reads.

Each output has a scale for each block of 32 inputs. In 8 bits a weight is `scale * value`. In 4 bits it is
`scale * (value - zero_point / 16)`. Outputs lie in panels of 16, and both dimensions are padded with zeros.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tiltlm_kernels import native

BLOCK, PANEL = 32, 16  # inputs, and outputs
ZERO_POINT_STEPS = 16  # a zero point is stored in sixteenths of a value


@dataclass(frozen=True)
class QuantisedWeight:
    # In 8 bits, int8 [panels, blocks, 8, PANEL, 4]: each output's weights for four inputs lie side by side.
    # In 4 bits, uint8 [panels, blocks, 4, PANEL, 4]. The high nibbles are of the inputs 16 further on.
    values: Tensor
    scales: Tensor  # [panels, blocks, PANEL] bfloat16
    zero_points: Tensor | None  # the same shape in uint8; None in 8 bits
    outputs: int
    inputs: int
    backend: str  # of its matmuls
    input_scales: Tensor | None = None  # [inputs] float32: a further factor of each input's weights. Only for C
    transposed: bool = False  # a view: `outputs` and `inputs` are swapped, and the tensors are as they were stored

    @property
    def bits(self) -> int:
        return 8 if self.zero_points is None else 4  # only the 4-bit format has zero points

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
