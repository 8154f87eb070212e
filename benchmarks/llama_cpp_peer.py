"""llama.cpp or ik_llama.cpp as a timed peer: llama_cpp_driver.cpp, built against a CMake build, in its own process."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from peer_process import PeerProcess


class Settings(NamedTuple):
    flash_attention: bool = True
    kv_type: str = "f16"
    unified_cache: bool = False  # one KV cache for all rows, as ik_llama.cpp always has
    repack: bool = True  # interleaves the weights' rows while loading
    ubatch: int = 512


@dataclass(frozen=True)
class LlamaCpp:
    name: str
    driver: Path
    defaults = Settings()

    @classmethod
    def build(cls, cmake_build, folder):
        """Compiles the driver against the shared libraries in a CMake build folder of either project."""
        source = Path(re.search(r"CMAKE_HOME_DIRECTORY:\w+=(.*)", (cmake_build / "CMakeCache.txt").read_text())[1])
        is_ik = (source / "ggml/src/iqk").exists()
        name, library = "ik_llama.cpp" if is_ik else "llama.cpp", next(cmake_build.resolve().rglob("libllama.so"))
        flags = ["-O3", "-march=native", "-w", *["-DIK"] * is_ik, f"-I{source}/include", f"-I{source}/ggml/include"]
        files = Path(__file__).with_name("llama_cpp_driver.cpp"), library, f"-Wl,-rpath,{library.parent}"
        subprocess.run(["g++", *flags, *files, "-o", folder / name], check=True)
        return cls(name, folder / name)

    def changes(self, rows):
        """Returns the changes of `Settings` to try, one after another, in the search for the fastest."""
        changes = [{"kv_type": "q8_0"}, {"kv_type": "bf16"}, {"flash_attention": False, "kv_type": "f16"}]
        if self.name == "ik_llama.cpp":
            return [*changes, {"repack": False}]
        return [*changes, {"unified_cache": True}] if rows > 1 else changes

    def start(self, model, rows, context, settings):
        flash_attention, kv_type, *rest = settings
        arguments = torch.get_num_threads(), rows, context, int(flash_attention), kv_type, *map(int, rest)
        return PeerProcess([self.driver, model.gguf, *map(str, arguments)])
