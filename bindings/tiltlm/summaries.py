"""`tiltlm summarize`: summaries from an encoder-decoder model, which can be steered toward a topic."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tiltlm.engine import Engine, core_of
from tiltlm_engine.assets.corpus.builder import count_texts
from tiltlm_engine.assets.corpus.context import match_context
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
        """Loads the model. A multi-task one, such as T5, gets its prefix and settings for summarisation."""
        torch_device = choose_device(device)
        torch_dtype = choose_dtype(dtype, torch_device)
        model = pretrained.load_model(name, torch_dtype, False, revision)
        if not model.config.is_encoder_decoder:
            raise TiltError(f"{name} is not an encoder-decoder model, such as BART, T5 or Pegasus")
        task = dict((getattr(model.config, "task_specific_params", None) or {}).get("summarization", {}))
        self._prefix = task.pop("prefix", "")
        model.generation_config.update(**task)
        tokenizer = pretrained.load_tokenizer(name, revision)
        self.engine = Engine.from_model(model, tokenizer, device=torch_device, dtype=torch_dtype, **options)

    def build_prompt(self, article: str, truncate: bool) -> str:
        """Returns the article after the task's prefix. One that is too long is refused, or truncated with a warning."""
        text, tokenizer, limit = self._prefix + article, self.engine.tokenizer, core_of(self.engine).positions
        count = len(tokenizer.encode(text, verbose=False))
        if count <= limit:
            return text
        problem = f"the article has {count:,} tokens, and the model takes {limit:,}"
        if not truncate:
            raise TiltError(f"{problem}; shorten it, or pass --truncate to summarise its beginning")
        spans = tokenizer(text, truncation=True, max_length=limit, return_offsets_mapping=True)["offset_mapping"]
        kept = text[: max(start for start, _ in spans)].rstrip()
        message, rest = "%s; left out its last %s characters, from %r", text[len(kept) :]
        logging.getLogger("tiltlm").warning(message, problem, f"{len(rest):,}", rest[:40].strip())
        return kept

    def summarise(self, prompt: str, controls: Sequence[Control], fields: Mapping[str, Any]) -> list[Completion]:
        """Returns a summary for each beam, best first."""
        defaults = core_of(self.engine).generation.defaults
        length = max(defaults.get("max_tokens", MAX_TOKENS), fields.get("min_tokens", 0))
        beams = fields.get("num_beams", defaults.get("num_beams", 1))
        return self.engine.generate(prompt, controls=controls, n=beams, **{"max_tokens": length, **fields})

    def summarise_about(
        self, prompt: str, topics: Sequence[str], others: Sequence[Control], fields: Mapping[str, Any]
    ) -> tuple[Completion, float]:
        """Raises a PPMI bias toward `topics` until a summary names them. Returns the best one, and its strength."""
        attempts, in_article = [], self._topics_in(prompt, topics)
        for strength in ABOUT_STRENGTHS:
            beams = self.summarise(prompt, [PPMI("prompt", topics, strength=strength), *others], fields)
            attempts += [(in_article - self._topics_in(summary.text, topics), summary, strength) for summary in beams]
            if not all(missing for missing, *_ in attempts):
                break
        missing, summary, strength = min(attempts, key=lambda attempt: len(attempt[0]))
        if missing:
            logging.getLogger("tiltlm").warning("the summary does not name %s", ", ".join(map(repr, sorted(missing))))
        return summary, strength

    def _topics_in(self, text: str, topics: Sequence[str]) -> set[str]:
        """Returns the topics that the text mentions, in any inflection."""
        named: set[str] = set()
        with contextlib.suppress(TiltError):  # an empty text names nothing
            words = count_texts([clean_summary(text)], core_of(self.engine).vocabulary)
            for topic in topics:
                with contextlib.suppress(RequestError):
                    match_context(words, [topic], variants=True)  # raises if the topic is absent
                    named.add(topic)
        return named


def clean_summary(summary: str) -> str:
    return summary.replace("<n>", " ").strip()  # Pegasus writes a line break as <n>
