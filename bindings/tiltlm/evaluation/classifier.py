"""A Hugging Face text classifier, used to label training texts and to judge samples."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.loader.pretrained import load_tokenizer, load_weights, model_positions, split_revision
from tiltlm_engine.models.loader.weights import pack_linears

BATCH_SIZE = 16


class Classifier:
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

    @torch.inference_mode()
    def logits(self, texts: Sequence[str], advance: Callable[[int], object], hypothesis: str = "") -> Tensor:
        """Returns logits [texts, labels], with long texts truncated. `hypothesis` is for an entailment model."""
        max_len = min(self._tokenizer.model_max_length, model_positions(self._model))
        batch_size = BATCH_SIZE if self._tokenizer.pad_token and self._model.config.pad_token_id is not None else 1
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        logits = torch.empty(len(texts), len(self.labels))
        for start in range(0, len(texts), batch_size):
            indices = order[start : start + batch_size]
            batch = [texts[i] for i in indices]
            hypotheses = [hypothesis] * len(batch) if hypothesis else None
            inputs = self._tokenizer(
                batch, hypotheses, padding=batch_size > 1, truncation=True, max_length=max_len, return_tensors="pt"
            )
            logits[indices] = self._model(**inputs.to(self._model.device)).logits.float().cpu()
            advance(len(indices))
        return logits
