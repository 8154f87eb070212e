"""GPT-NeoX (Pythia): attention and the MLP in parallel, and a QKV weight that is interleaved by head."""

from typing import Any

from torch import Tensor

from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families.llama import Llama


class GPTNeoX(Llama):
    title = "GPT-NeoX, Pythia"
    eps_key = "layer_norm_eps"
    gated = False
    grouped_query = False
    embedding = "embed_in"
    final_norm = "final_layer_norm"
    qkv, out = ["layers.{}.attention.query_key_value"], "layers.{}.attention.dense"
    up, down = ["layers.{}.mlp.dense_h_to_4h"], "layers.{}.mlp.dense_4h_to_h"

    def build(self, **options: Any) -> CausalLM:
        return super().build(parallel_residual=bool(self.config.use_parallel_residual))

    def permute_qkv(self, rows: Tensor) -> Tensor:
        return super().permute_qkv(rows.unflatten(0, (self.num_heads, 3, -1)).transpose(0, 1).flatten(0, 2))
