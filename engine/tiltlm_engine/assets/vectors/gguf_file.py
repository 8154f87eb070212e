"""llama.cpp's control vectors. The tensor `direction.N` is added to block N's output."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from tiltlm_engine.base.errors import TiltError

ARCHITECTURE = "controlvector"


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_gguf(path: Path) -> dict[str, np.ndarray]:
    import gguf

    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise TiltError(f"it is cut off or damaged ({error})") from None
    field = reader.get_field("general.architecture")
    if (architecture := field and field.contents()) != ARCHITECTURE:
        raise TiltError(f"its architecture is {architecture}, and not {ARCHITECTURE}")
    # The reader gives quantised types and bfloat16 as bytes, and the others as they are.
    return {
        own.name: np.array(gguf.dequantize(own.data, own.tensor_type) if own.data.dtype == np.uint8 else own.data, "f4")
        for own in reader.tensors
    }


def write_gguf(path: Path, directions: Mapping[int, Tensor], model: str | None) -> None:
    import gguf

    kept = {block: own for block, own in directions.items() if block}
    if not kept:
        raise TiltError("llama.cpp cannot steer block 0, and the vector has no other")
    if 0 in directions:
        logging.getLogger("tiltlm").warning("llama.cpp cannot steer block 0, so the GGUF file leaves it out")
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    writer.add_string(f"{ARCHITECTURE}.model_hint", model or "unknown")  # repeng requires one
    writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(kept))
    for block, own in kept.items():
        writer.add_tensor(f"direction.{block}", own.numpy())
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
