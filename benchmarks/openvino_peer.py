"""OpenVINO GenAI as a timed peer, from an environment of its own that also has optimum-intel and nncf."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from peer_process import PeerProcess

FORMATS = {"int8": ["int8"], "int4": ["int4", "--sym", "--group-size", "64", "--ratio", "1"]}


class Settings(NamedTuple):
    kv_type: str = "u8"
    group_size: int = 32  # of the inputs' rounding to 8 bits, which 0 turns off


@dataclass(frozen=True)
class OpenVino:
    environment: Path
    name = "OpenVINO GenAI"
    defaults = Settings()

    def changes(self, rows):
        return [{"kv_type": "bf16"}, {"group_size": 0}, {"group_size": 64}, {"group_size": 128}]

    def start(self, model, rows, context, settings):
        folder = model.folder / "openvino" / model.weights
        if not folder.exists():
            options = "--model", model.checkpoint, "--task", "text-generation-with-past", "--weight-format"
            command = self.environment / "bin/optimum-cli", "export", "openvino", *options, *FORMATS[model.weights]
            subprocess.run([*command, draft := folder.with_suffix(".part")], check=True, capture_output=True)
            draft.rename(folder)
        worker, sizes = Path(__file__).with_name("openvino_worker.py"), (torch.get_num_threads(), rows, context)
        return PeerProcess([self.environment / "bin/python", "-I", worker, folder, *map(str, (*sizes, *settings))])
