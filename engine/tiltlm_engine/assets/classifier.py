"""A Hugging Face text classifier, which labels training texts and judges samples; and those that requests can name."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError, TiltError, truncate
from tiltlm_engine.models.loader.pretrained import load_tokenizer, load_weights, model_positions, split_revision
from tiltlm_engine.models.loader.weights import pack_linears

BATCH_SIZE = 16
CACHE_SIZE = 4  # loaded classifiers that have no registered name
HYPOTHESIS = "This text is {}."


class Classifier:
    """Thread-safe."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        from transformers import AutoModelForSequenceClassification

        try:
            model = load_weights(AutoModelForSequenceClassification, *split_revision(name), dtype)
        except TiltError as error:  # such as a language model's, whose files have no classification layer
            raise TiltError(f"{name} is not a text classifier, or cannot be read: {error}") from None
        if model.config.num_labels < 2:
            raise TiltError(f"{name} is not a text classifier with two labels or more")
        self._model, self._tokenizer = pack_linears(model.to(device).eval()), load_tokenizer(*split_revision(name))
        self.labels = [model.config.id2label[index].lower() for index in range(model.config.num_labels)]
        self._lock = threading.Lock()  # a fast tokenizer keeps its truncation and padding as state

    @torch.inference_mode()
    def logits(
        self, texts: Sequence[str], advance: Callable[[int], object], hypothesis: str = "", keep_end: bool = False
    ) -> Tensor:
        """Returns logits [texts, labels]. `hypothesis` is for an entailment model.

        A long text loses its end or, with `keep_end`, its start.
        """
        max_len = min(self._tokenizer.model_max_length, model_positions(self._model))
        batch_size = BATCH_SIZE if self._tokenizer.pad_token and self._model.config.pad_token_id is not None else 1
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        logits = torch.empty(len(texts), len(self.labels))
        for start in range(0, len(texts), batch_size):
            indices = order[start : start + batch_size]
            batch = [texts[i] for i in indices]
            hypotheses = [hypothesis] * len(batch) if hypothesis else None
            with self._lock:
                self._tokenizer.truncation_side = "left" if keep_end else "right"
                inputs = self._tokenizer(
                    batch, hypotheses, padding=batch_size > 1, truncation=True, max_length=max_len, return_tensors="pt"
                )
                logits[indices] = self._model(**inputs.to(self._model.device)).logits.float().cpu()
            advance(len(indices))
        return logits

    def find_label(self, label: str | int) -> str | None:
        """Resolves a name, in any letter case, or an index. An entailment model takes any name, zero-shot."""
        name = str(label).lower()
        if name not in self.labels and name in map(str, range(len(self.labels))):
            return self.labels[int(name)]
        return name if name in self.labels or ("entailment" in self.labels and isinstance(label, str)) else None

    @torch.inference_mode()
    def probabilities(self, texts: Sequence[str], label: str) -> Tensor:
        """Returns each text's probability of a label that `find_label` gave. A long text is judged by its end."""
        hypothesis = "" if label in self.labels else HYPOTHESIS.format(label)
        logits = self.logits(texts, lambda count: None, hypothesis, keep_end=True)
        if hypothesis and "neutral" in self.labels:  # zero-shot weighs entailment against contradiction alone
            logits[:, self.labels.index("neutral")] = -torch.inf
        is_multi_label = self._model.config.problem_type == "multi_label_classification"
        probabilities = logits.sigmoid() if is_multi_label else logits.softmax(1)
        return probabilities[:, self.labels.index("entailment" if hypothesis else label)]


class Classifiers:
    """An engine's classifiers. Thread-safe."""

    def __init__(self, device: torch.device) -> None:
        self.registered: dict[str, Classifier] = {}
        self._load, self._lock = lru_cache(CACHE_SIZE)(partial(Classifier, device=device)), threading.Lock()

    def register(self, name: str, source: object) -> None:
        if not isinstance(name, str) or not name:
            raise TiltError(f"{name!r} cannot be a classifier's name")
        if not isinstance(source, str | os.PathLike):
            raise TiltError(f"a classifier is a name on Hugging Face or a folder, not {type(source).__name__}")
        self.registered = self.registered | {name: self.find(os.fspath(source), may_load=True)}

    def find(self, source: str | os.PathLike[str] | Classifier, may_load: bool) -> Classifier:
        """Returns a registered classifier or, if it `may_load`, one from Hugging Face or a folder."""
        if isinstance(source, Classifier):
            return source
        if isinstance(source, str) and source in self.registered:
            return self.registered[source]
        if not may_load:
            name = truncate(str(source), 100)
            raise RequestError(
                "classifier", f"no classifier is registered as {name!r}; there are: {sorted(self.registered)}"
            )
        try:
            with self._lock:
                return self._load(os.path.expanduser(source))
        except TiltError as error:
            raise RequestError("classifier", str(error)) from None
