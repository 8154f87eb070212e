"""What a checkpoint's generation settings say about a request."""

from dataclasses import dataclass, replace
from typing import Any

from tiltlm_engine.requests.request import Request, with_fallbacks

FIELDS = ("temperature", "top_k", "top_p", "repetition_penalty", "num_beams")
RULES = {  # logits processors that no request field replaces, each with the value that turns it off
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
}


@dataclass(frozen=True)
class Checkpoint:
    """Of a causal model, the defaults for a request's fields are not kept."""

    eos: frozenset[int]
    length_penalty: float
    early_stopping: bool | str
    decoder_start: int | None  # None for a causal model
    forced_first: int  # tokens that every output begins with
    forced_last: int | None  # the token that ends an output at its limit
    samples: bool
    defaults: dict[str, Any]
    rules: dict[str, Any]  # for the sampler to apply. An encoder-decoder's are left to `generate`

    @classmethod
    def of(cls, model: Any, tokenizer: Any, vocab: int) -> "Checkpoint":
        said = {name: value for name, value in model.generation_config.to_dict().items() if value is not None}
        eos = frozenset(
            x for x in [*_listed(said.get("eos_token_id")), tokenizer.eos_token_id] if x is not None and x < vocab
        )
        ranking = said.get("length_penalty", 1.0), said.get("early_stopping", False)
        forced_last = _listed(said.get("forced_eos_token_id"))[0]
        if not model.config.is_encoder_decoder:
            rules = {name: said[name] for name, off in RULES.items() if said.get(name, off) != off}
            return cls(eos, *ranking, None, 0, forced_last, True, {}, rules)
        defaults = {name: said[name] for name in FIELDS if name in said}
        for field, end in (("max_tokens", "max"), ("min_tokens", "min")):  # a length counts the decoder's start too
            if count := said.get(f"{end}_new_tokens", max(said.get(f"{end}_length", 0) - 1, 0)):
                defaults[field] = count
        start = said.get("decoder_start_token_id", said.get("bos_token_id"))
        forced = int("forced_bos_token_id" in said), forced_last
        return cls(eos, *ranking, start, *forced, said.get("do_sample", False), defaults, {})

    def filled(self, request: Request) -> Request:
        """An encoder-decoder's request, with what it leaves out as the checkpoint's own `generate` would have it."""
        if self.decoder_start is None:
            return with_fallbacks(request)
        fields = {name: value for name, value in self.defaults.items() if getattr(request, name) is None}
        sampled = any(getattr(request, name) is not None for name in ("temperature", "top_k", "top_p")) or request.min_p
        if sampled or (request.n > fields.get("num_beams", 1) and not request.unique_first_token):
            fields.pop("num_beams", None)
        elif not self.samples:
            fields["temperature"] = 0
        request = with_fallbacks(request)
        if "min_tokens" in fields:
            fields["min_tokens"] = min(fields["min_tokens"], fields.get("max_tokens", request.max_tokens))
        return replace(request, **fields)


def _listed(tokens: Any) -> list[Any]:
    return list(tokens) if isinstance(tokens, list | tuple) else [tokens]
