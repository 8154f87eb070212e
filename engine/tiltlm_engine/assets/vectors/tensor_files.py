"""Reads the tensors that `torch.save` and `numpy.save` write, without running any code that a file holds."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tiltlm_engine.base.asset_file import DAMAGED
from tiltlm_engine.base.errors import TiltError, truncate

MAX_BYTES = 1 << 28  # so that a model's checkpoint is refused before it is read
NPY_MAGIC, TORCH_MAGICS = b"\x93NUMPY", (b"PK\x03\x04", b"\x80")  # torch writes a zip archive, or formerly pickles


def read_tensor_file(path: Path) -> Any:
    """Returns the array, the tensor or the plain container of tensors that the file holds."""
    with path.open("rb") as file:
        start = file.read(len(NPY_MAGIC))
    if not start.startswith((NPY_MAGIC, *TORCH_MAGICS)):
        raise TiltError("it is neither safetensors nor GGUF, .pt or .npy" if start else "it is empty")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise TiltError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    # On a damaged file, both libraries raise errors of many types.
    try:
        if start == NPY_MAGIC:  # mapped, so that a false shape in the header allocates nothing
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with path.open("rb") as file:  # given a path, torch would choose its reader by the suffix
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise TiltError(_cause(error, is_bare_pickle=start.startswith(b"\x80"))) from None


def _cause(error: Exception, is_bare_pickle: bool) -> str:
    advice = "which could run code, so it was not loaded; save plain tensors with torch.save or numpy.save"
    if "Python objects" in str(error):
        return f"it is a pickle of Python objects, {advice}"
    if isinstance(error, pickle.UnpicklingError):
        name = re.search(r"GLOBAL (\S+)", str(error))
        doubt = "it is cut off, or " * is_bare_pickle  # half a name looks like an unknown one
        return f"{doubt}it is a pickle that holds {truncate(name[1], 100) if name else 'more than tensors'}, {advice}"
    return f"{DAMAGED} with torch.save or numpy.save"
