"""The parts of a checkpoint's generation config that the engine follows."""

from dataclasses import dataclass, replace
from typing import Any

from tiltlm_engine.requests.request import Request, with_fallbacks

REQUEST_FIELDS = ("temperature", "top_k", "top_p", "repetition_penalty", "num_beams")
PROCESSORS = {  # logits processors that no request field replaces, each with the value that turns it off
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
class GenerationConfig:
    eos: frozenset[int]
    length_penalty: float
    early_stopping: bool | str
    forced_eos: int | None  # the token that ends an output at `max_tokens`
    processors: dict[str, Any]  # for the sampler to apply; an encoder-decoder's are left to `generate`
    # The rest is read only from an encoder-decoder.
    defaults: dict[str, Any]  # for request fields
    decoder_start: int | None = None
    num_forced_bos: int = 0
    do_sample: bool = True

    @classmethod
    def of(cls, model: Any, tokenizer: Any, vocab_size: int) -> "GenerationConfig":
        """Reads a model's stop and beam settings, and its logits processors or an encoder-decoder's defaults."""
        given = {name: value for name, value in model.generation_config.to_dict().items() if value is not None}
        eos = [*_as_list(given.get("eos_token_id")), tokenizer.eos_token_id]
        eos_ids = frozenset(x for x in eos if x is not None and x < vocab_size)
        forced_eos = _as_list(given.get("forced_eos_token_id"))[0]
        common = eos_ids, given.get("length_penalty", 1.0), given.get("early_stopping", False), forced_eos
        if not model.config.is_encoder_decoder:
            processors = {name: given[name] for name, off in PROCESSORS.items() if given.get(name, off) != off}
            return cls(*common, processors, {})
        defaults = {name: given[name] for name in REQUEST_FIELDS if name in given}
        for end in ("max", "min"):  # transformers' lengths count the decoder's start token too
            if count := given.get(f"{end}_new_tokens", max(given.get(f"{end}_length", 0) - 1, 0)):
                defaults[f"{end}_tokens"] = count
        start = given.get("decoder_start_token_id", given.get("bos_token_id"))
        return cls(*common, {}, defaults, start, int("forced_bos_token_id" in given), given.get("do_sample", False))

    def with_defaults(self, request: Request) -> Request:
        """Fills the request's unset fields: for an encoder-decoder as its `generate` would, and else with ours."""
        if self.decoder_start is None:
            return with_fallbacks(request)
        fields = {name: value for name, value in self.defaults.items() if getattr(request, name) is None}
        samples = any(getattr(request, name) is not None for name in ("temperature", "top_k", "top_p")) or request.min_p
        if samples or (request.n > fields.get("num_beams", 1) and not request.unique_first_token):
            fields.pop("num_beams", None)
        elif not self.do_sample:
            fields["temperature"] = 0
        request = with_fallbacks(request)
        if "min_tokens" in fields:
            fields["min_tokens"] = min(fields["min_tokens"], fields.get("max_tokens", request.max_tokens))
        return replace(request, **fields)


def _as_list(token_ids: Any) -> list[Any]:
    return list(token_ids) if isinstance(token_ids, list | tuple) else [token_ids]
