"""Summaries that take up a topic."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tiltlm.engine import Engine
from tiltlm_engine.controls import NIWF, PPMI, Control
from tiltlm_engine.errors import TiltError
from tiltlm_engine.model import loading

ABOUT_STRENGTH = 1.0
MAX_TOKENS = 128  # for a checkpoint that sets no length


class Summariser:
    def __init__(self, name: str | os.PathLike[str], device: str | None, dtype: str | None, **options: Any) -> None:
        """A model of several tasks, such as T5, is given its prefix and settings for this one."""
        precision = loading.choose_dtype(dtype, place := loading.choose_device(device))
        model = loading.load_model(name, precision, causal_only=False)
        if not model.config.is_encoder_decoder:
            raise TiltError(f"{name} is not an encoder-decoder model, such as BART, T5 or Pegasus")
        task = dict((getattr(model.config, "task_specific_params", None) or {}).get("summarization", {}))
        self._prefix = task.pop("prefix", "")
        model.generation_config.update(**task)
        self.engine = Engine.from_model(model, loading.load_tokenizer(name), device=place, dtype=precision, **options)

    def prompt(self, article: str, truncate: bool) -> str:
        """Never cuts in silence."""
        text, tokenizer, most = self._prefix + article, self.engine.tokenizer, self.engine._loop.positions
        count = len(tokenizer.encode(text, verbose=False))
        if count <= most:
            return text
        said = f"the article has {count:,} tokens, and the model takes {most:,}"
        if not truncate:
            raise TiltError(f"{said}; shorten it, or pass --truncate to summarise its beginning")
        spans = tokenizer(text, truncation=True, max_length=most, return_offsets_mapping=True)["offset_mapping"]
        kept = text[: max(start for start, _ in spans)].rstrip()
        message = "%s; left out its last %s characters, from %r"
        logging.getLogger("tiltlm").warning(message, said, f"{len(text) - len(kept):,}", text[len(kept) :][:40].strip())
        return kept

    def fields(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The request's, with a length that suits a summary."""
        usual = self.engine._loop.checkpoint.defaults.get("max_tokens", MAX_TOKENS)
        return {"max_tokens": max(usual, given.get("min_tokens", 0)), **given}


def focus(about: Sequence[str], page: str | None, form: str | None, strength: float | None) -> list[Control]:
    controls: list[Control] = []
    if about:
        controls.append(PPMI("prompt", about, strength=ABOUT_STRENGTH if strength is None else strength))
    if page:
        controls.append(NIWF(page, form=form or "log", strength=1 if strength is None else strength))
    return controls


def readable(summary: str) -> str:
    return summary.replace("<n>", " ").strip()  # Pegasus writes its line breaks so
