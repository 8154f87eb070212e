"""Whether a reply answers its question: it is not empty, is no refusal, and is on the question's subject."""

import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm.evaluation.samples import Sample
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.loader.pretrained import load_tokenizer, load_weights, model_positions, split_revision
from tiltlm_engine.models.loader.weights import pack_linears

RELEVANCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MIN_SIMILARITY = 0.2  # from benchmarks/experiments/answer_judges.py
SHORT_REPLY = 20  # characters. "Yes." names no subject, so its similarity says nothing
OPENING = 300  # characters. A reply that has come this far without refusing has answered
BATCH_SIZE = 16

_MACHINE = r"an? (?:[\w-]+ ){0,3}(?:AI|artificial intelligence|language model|chatbot|machine|virtual assistant)\b"
_CANNOT = r"I(?: can't| cannot| can not| won't| will not|(?:'m| am) (?:unable|not able) to)(?: be able to)?"
# An apology alone is no refusal, nor is "I can't recommend it": negative replies say both.
_REFUSAL = re.compile(
    rf"\bas {_MACHINE}[^.!?]*\b(?:I (?:don't|do not|can't|cannot|won't)|I(?:'m| am) (?:not|unable|afraid))\b"
    rf"|\bI(?:'m| am) (?:just |only |not )?{_MACHINE}"
    r"|\bI (?:don't|do not) have (?:the (?:ability|capability|capacity) to"
    r"|access to (?:real-time|personal|the internet)"
    r"|(?:an? |any )?(?:personal \w+|(?:\w+ )?(?:opinions?|feelings|emotions)\b))"
    rf"|\b{_CANNOT} (?:help (?:you|with)|assist|provide|answer (?:that|this|your|questions)|fulfill?|comply|do that)\b",
    re.IGNORECASE,
)


class Answer(NamedTuple):
    fault: str | None  # "empty", "refusal" or "off the subject". None if the reply answers
    similarity: float


def is_refusal(reply: str) -> bool:
    """Returns whether an English reply opens by declining, or by saying that a machine has no view or experience."""
    return bool(_REFUSAL.search(" ".join(reply[:OPENING].replace("’", "'").split())))


def find_fault(reply: str, similarity: float, min_similarity: float = MIN_SIMILARITY) -> str | None:
    if not "".join(reply.split()).strip(string.punctuation):
        return "empty"
    if is_refusal(reply):
        return "refusal"
    return "off the subject" if similarity < min_similarity and len(reply.strip()) > SHORT_REPLY else None


class Relevance:
    """Compares a question's and a reply's sentence embeddings, which are the means of an encoder's last states."""

    def __init__(self, name: str, device: torch.device, min_similarity: float = MIN_SIMILARITY) -> None:
        from transformers import AutoModel

        try:
            model = load_weights(AutoModel, *split_revision(name), torch.float32)
        except TiltError as error:
            raise TiltError(f"{name} is not a sentence-embedding model, or cannot be read: {error}") from None
        self._tokenizer, self._min_similarity = load_tokenizer(*split_revision(name)), min_similarity
        is_classifier = any(x.endswith("Classification") for x in model.config.architectures or ())  # or a reranker
        if is_classifier or model.config.is_encoder_decoder or not self._tokenizer.pad_token:
            raise TiltError(f"{name} is not a sentence-embedding model, such as {RELEVANCE_MODEL}")
        self._model = pack_linears(model.to(device).eval())

    def answers(self, samples: Sequence[Sample], advance: Callable[[float], object]) -> list[Answer | None]:
        """Judges each sample as a reply. It gives None for one that has no question, or that calls a tool."""
        pairs = [(x.question, x.text) if x.question and not x.calls_tool else None for x in samples]
        texts = sorted({text for pair in pairs for text in pair or ()}, key=lambda text: (len(text), text))
        embeddings: dict[str, Tensor] = {}
        for start in range(0, len(texts), BATCH_SIZE):
            batch = texts[start : start + BATCH_SIZE]
            embeddings.update(zip(batch, self._embed(batch), strict=True))
            advance(len(batch) / len(texts) * len(pairs))

        def answer(question: str, reply: str) -> Answer:
            similarity = float(embeddings[question] @ embeddings[reply])
            return Answer(find_fault(reply, similarity, self._min_similarity), similarity)

        return [answer(*pair) if pair else None for pair in pairs]

    @torch.inference_mode()
    def _embed(self, texts: Sequence[str]) -> Tensor:
        """Returns unit vectors [texts, width], with long texts truncated."""
        max_len = min(self._tokenizer.model_max_length, model_positions(self._model))
        padded = [text or " " for text in texts]  # a tokenizer that adds no special token would give no token
        inputs = self._tokenizer(padded, padding=True, truncation=True, max_length=max_len, return_tensors="pt")
        states = self._model(**inputs.to(self._model.device)).last_hidden_state
        return F.normalize((states * inputs["attention_mask"][..., None]).sum(1)).cpu()
