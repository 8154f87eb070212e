"""Summaries that take up a topic."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tiltlm.engine import Engine, core_of
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.counting import count_texts
from tiltlm_engine.base.config import choose_device, choose_dtype
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.controls.builtin import PPMI, Control
from tiltlm_engine.models.loader import pretrained
from tiltlm_engine.outputs import Completion

ABOUT_STRENGTHS = (3.0, 4.5, 6.0)  # topics differ in what they need, and more than that crowds out the main story
MAX_TOKENS = 128  # for a checkpoint that sets no length


class Summariser:
    def __init__(
        self,
        name: str | os.PathLike[str],
        device: str | None,
        dtype: str | None,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        """A model of several tasks, such as T5, is given its prefix and settings for this one."""
        precision = choose_dtype(dtype, place := choose_device(device))
        model = pretrained.load_model(name, precision, False, revision)
        if not model.config.is_encoder_decoder:
            raise TiltError(f"{name} is not an encoder-decoder model, such as BART, T5 or Pegasus")
        task = dict((getattr(model.config, "task_specific_params", None) or {}).get("summarization", {}))
        self._prefix = task.pop("prefix", "")
        model.generation_config.update(**task)
        self.engine = Engine.from_model(
            model, pretrained.load_tokenizer(name, revision), device=place, dtype=precision, **options
        )

    def prompt(self, article: str, truncate: bool) -> str:
        """Never cuts in silence."""
        text, tokenizer, most = self._prefix + article, self.engine.tokenizer, core_of(self.engine).positions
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

    def summaries(self, prompt: str, controls: Sequence[Control], fields: Mapping[str, Any]) -> list[Completion]:
        """One for each beam, best first."""
        usual = core_of(self.engine).generation.defaults
        length = max(usual.get("max_tokens", MAX_TOKENS), fields.get("min_tokens", 0))
        beams = fields.get("num_beams", usual.get("num_beams", 1))
        return self.engine.generate(prompt, controls=controls, n=beams, **{"max_tokens": length, **fields})

    def about(
        self, prompt: str, topics: Sequence[str], others: Sequence[Control], fields: Mapping[str, Any]
    ) -> tuple[Completion, float]:
        """The best summary that names the topics, at the lowest strength that gives one; and that strength."""
        tried, wanted = [], self._named(prompt, topics)
        for strength in ABOUT_STRENGTHS:
            found = self.summaries(prompt, [PPMI("prompt", topics, strength=strength), *others], fields)
            tried += [(wanted - self._named(summary.text, topics), summary, strength) for summary in found]
            if not all(missing for missing, *_ in tried):
                break
        missing, summary, strength = min(tried, key=lambda attempt: len(attempt[0]))
        if missing:
            logging.getLogger("tiltlm").warning("the summary does not name %s", ", ".join(map(repr, sorted(missing))))
        return summary, strength

    def _named(self, text: str, topics: Sequence[str]) -> set[str]:
        named: set[str] = set()
        with contextlib.suppress(TiltError):  # an empty text names nothing
            words = count_texts([readable(text)], core_of(self.engine).vocabulary)
            for topic in topics:
                with contextlib.suppress(RequestError):
                    match_context(words, [topic], variants=True)
                    named.add(topic)
        return named


def readable(summary: str) -> str:
    return summary.replace("<n>", " ").strip()  # Pegasus writes its line breaks so
