"""A Hugging Face text classifier, as a labeller or a judge."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.loader.pretrained import load_tokenizer, load_weights, model_positions, pinned
from tiltlm_engine.models.loader.weights import pack_linears

BATCH = 16


class Classifier:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        from transformers import AutoModelForSequenceClassification

        try:
            model = load_weights(AutoModelForSequenceClassification, *pinned(name), dtype)
        except TiltError as error:  # such as a language model's, whose files have no classification layer
            raise TiltError(f"{name} is not a text classifier, or cannot be read: {error}") from None
        if model.config.num_labels < 2:
            raise TiltError(f"{name} is not a text classifier with two labels or more")
        self._model, self._tokenizer = pack_linears(model.to(device).eval()), load_tokenizer(*pinned(name))
        self.labels = [model.config.id2label[index].lower() for index in range(model.config.num_labels)]

    @torch.inference_mode()
    def logits(self, texts: Sequence[str], advance: Callable[[int], object], hypothesis: str = "") -> Tensor:
        """[texts, labels]. A text is cut to what the classifier reads. The hypothesis is for an entailment model."""
        limit = min(self._tokenizer.model_max_length, model_positions(self._model))
        size = BATCH if self._tokenizer.pad_token and self._model.config.pad_token_id is not None else 1
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))
        logits = torch.empty(len(texts), len(self.labels))
        for start in range(0, len(texts), size):
            places = order[start : start + size]
            batch = [texts[place] for place in places]
            second = [hypothesis] * len(batch) if hypothesis else None
            inputs = self._tokenizer(
                batch, second, padding=size > 1, truncation=True, max_length=limit, return_tensors="pt"
            )
            logits[places] = self._model(**inputs.to(self._model.device)).logits.float().cpu()
            advance(len(places))
        return logits
