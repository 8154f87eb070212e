"""The errors of loading a model."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import refuse_lfs_pointer
from tiltlm_engine.models.loader.gguf.file import is_gguf


@contextlib.contextmanager
def load_errors(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turns any error in the `with` body into a one-line `TiltError` that names the model."""
    try:
        yield
    except Exception as error:  # the hub, the file system and each format raise their own kinds
        cause = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # line 1, and the next after a ":"
        try:  # only now, since a clone may well leave the files that are not needed unfetched
            for file in sorted(Path(name).glob("*")):
                refuse_lfs_pointer(file)
        except TiltError as pointer:
            cause = f"{pointer} (the loader said: {cause})"
        hints_at_gguf = re.search("(?i)gguf|:I?Q[0-9]", os.fspath(name)) or any(Path(name).glob("*.gguf"))
        if hints_at_gguf and not is_gguf(name) and not Path(name, "config.json").exists():
            cause += " (a GGUF model is named by its file, as in folder/file.gguf or owner/repo:file.gguf)"
        raise TiltError(f"cannot load {name}: {cause}") from error
