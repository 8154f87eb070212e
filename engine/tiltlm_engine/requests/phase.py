"""`Phase`: a stretch of one sequence's output, with the controls that act on it.

Most outputs have one. A chat reply has one for each region, such as its reasoning, its answer and its tool calls.
A sequence enters the next by going through the queue again, as after a preemption, so no other part knows of regions.
"""

import struct
from dataclasses import dataclass

from tiltlm_engine.chat.reply_parser import Region
from tiltlm_engine.controls.base import Matcher
from tiltlm_engine.controls.bias import BiasState
from tiltlm_engine.controls.builtin import StepControl
from tiltlm_engine.controls.executor import ControlPlan
from tiltlm_engine.models.steering import VectorTerm


@dataclass(frozen=True, eq=False)
class Phase:
    region: Region
    start: int  # the output tokens before it. To its controls they are part of the prompt
    top_k: int
    bias: BiasState  # each sequence starts from this, and from copies of the matchers
    matchers: list[Matcher]
    step_controls: list[StepControl]
    vectors: list[VectorTerm]
    plan: ControlPlan | None
    pooling_start: int  # the first position in a classifier head's mean
    # Its constraint redraws a token that was no marker. The same random number would skew that draw.
    needs_new_uniforms: bool = False

    @property
    def aux_prompt_ids(self) -> list[int]:
        return self.plan.aux_prompt_ids if self.plan else []  # guidance's negative prompt

    @property
    def kv_multiplier(self) -> int:
        return 1 + self.plan.scratch_kv_multiplier if self.plan else 1  # its KV blocks over a plain sequence's

    @property
    def extra_keys(self) -> list[tuple[int, bytes]]:
        """For prefix hashes: each steering vector, with the first position whose K and V it changes."""
        return [(x.start, x.key + struct.pack("dq", x.strength, x.start)) for x in self.vectors]
