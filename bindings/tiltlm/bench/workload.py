"""`Workload`: a fixed batch of random prompts to benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiltlm.engine import Engine, core_of
from tiltlm_engine.requests.request import Request


@dataclass(frozen=True)
class Workload:
    """Prompts of random tokens, all of one length, so that a peer pays for no padding."""

    rows: int
    prompt_tokens: int = 8
    new_tokens: int = 32
    controls: Sequence[Any] = ()
    top_k: int | None = None

    def prompts(self, engine: Engine) -> list[list[int]]:
        token_ids = np.setdiff1d(np.arange(core_of(engine).vocabulary.size), engine.tokenizer.all_special_ids)
        return np.random.default_rng(0).choice(token_ids, (self.rows, self.prompt_tokens)).tolist()

    def requests(self, engine: Engine) -> list[Request]:
        shared = {"controls": self.controls, "top_k": self.top_k, "max_tokens": self.new_tokens, "ignore_eos": True}
        prompts = enumerate(self.prompts(engine))
        return [Request.from_dict({"prompt": prompt, "seed": seed, **shared}) for seed, prompt in prompts]
