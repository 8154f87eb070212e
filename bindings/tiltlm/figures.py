"""Saves matplotlib figures, and escapes the text in them."""

import re
from pathlib import Path
from typing import Any

from tiltlm_engine.base.files import atomic_write


def escape_unprintable(text: str) -> str:
    """Replaces the characters that XML cannot hold, such as control characters, with backslash escapes."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text)


def save_figure(figure: Any, path: Path) -> None:
    with atomic_write(path) as temp_path:
        figure.savefig(temp_path, dpi=110, format=path.suffix[1:].lower())


def is_figure(path: Path) -> bool:
    """Returns whether the file starts as a PNG, a PDF or an SVG does."""
    with path.open("rb") as file:
        return file.read(200).lstrip().startswith((b"\x89PNG", b"%PDF", b"<?xml", b"<svg"))
