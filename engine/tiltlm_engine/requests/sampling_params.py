"""`SamplingParams`. It imports no torch, so that the command line can derive its flags from it quickly."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tiltlm_engine.base.fields import UNSET, Flag, Index, Integer, Items, Number, OneOrMore, Params, Phrase, Text, param

MAX_SAMPLES, MAX_LOGPROBS, MAX_STOPS, MAX_STOP_TOKENS, MAX_BEAMS = 1024, 20, 16, 256, 64
# For a field that neither the request nor an encoder-decoder's checkpoint sets.
FALLBACKS = {"max_tokens": 32, "min_tokens": 0, "temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}
FALLBACKS |= {"num_beams": 1}
DEFAULT_TOP_K = 50
DRY_WINDOW, MAX_BREAKERS = 2048, 64


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Params):
    """A field whose default is `UNSET` is None until the engine has prepared the request."""

    max_tokens: Annotated[Index, param("The most new tokens to write. With `prompt_logprobs` it may be 0")] = UNSET
    n: Annotated[Integer, param("How many samples to write", ge=1, le=MAX_SAMPLES)] = 1
    seed: Annotated[Integer | None, param("Random if left out", ge=-(2**63), le=2**64 - 1)] = None
    temperature: Annotated[Number, param("0 is greedy", ge=0)] = UNSET
    top_k: Annotated[Integer | None, param("0 or -1 turns it off. PPLM and look-ahead have their own", ge=-1)] = None
    top_p: Annotated[Number, param("1 turns it off", gt=0, le=1)] = UNSET
    min_p: Annotated[Number, param("Drops tokens less likely than this share of the likeliest", ge=0, le=1)] = 0.0
    stop: Annotated[OneOrMore[Phrase], param("The text ends before the first of these", max_length=MAX_STOPS)] = ()
    stop_token_ids: Annotated[
        Items[Index], param("More tokens that end a sample, even under `ignore_eos`", max_length=MAX_STOP_TOKENS)
    ] = ()
    ignore_eos: Annotated[Flag, param("Go on past the end-of-text token")] = False
    min_tokens: Annotated[Index, param("No end-of-text or stop token comes before this many tokens")] = UNSET
    add_bos: Annotated[Flag | None, param("Put BOS first. Left out: for empty text, PPLM and look-ahead")] = None
    repetition_penalty: Annotated[Number, param("As in transformers, over the prompt and the output", gt=0)] = UNSET
    presence_penalty: Annotated[Number, param("As in OpenAI's API, over the output", ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[Number, param("As in OpenAI's API, over the output", ge=-2, le=2)] = 0.0
    dry_multiplier: Annotated[Number, param("The DRY penalty on repeating a run of tokens; try 0.8", ge=0, le=100)] = (
        0.0
    )
    dry_base: Annotated[Number, param("Its growth with each further token of the run", ge=1, le=100)] = 1.75
    dry_allowed_length: Annotated[Integer, param("The longest run that repeats for free", ge=1, le=DRY_WINDOW)] = 2
    dry_penalty_last_n: Annotated[Integer, param("How many tokens it searches. -1 is all that it can", ge=-1)] = -1
    dry_sequence_breakers: Annotated[
        Items[Phrase], param("A token that holds one of these ends a run", max_length=MAX_BREAKERS)
    ] = ("\n", ":", '"', "*")
    logprobs: Annotated[Index | None, param("Report the drawn token and this many best ones", le=MAX_LOGPROBS)] = None
    prompt_logprobs: Annotated[Index | None, param("The same for the prompt's own tokens", le=MAX_LOGPROBS)] = None
    num_beams: Annotated[Integer, param("Above 1, search with beams and do not sample", ge=1, le=MAX_BEAMS)] = UNSET
    length_penalty: Annotated[Number | None, param("Above 0 favours long beams", ge=-9, le=9)] = None
    unique_first_token: Annotated[Flag, param("The `n` outputs begin with different tokens")] = False
    lift: Annotated[Flag, param("Report how far the controls raised each drawn token")] = False
    trace: Annotated[Flag, param("Report PPLM's candidates for each token")] = False
    chat_template_kwargs: Annotated[dict[str, Any] | None, param("Variables for the chat template")] = None
    continue_final_message: Annotated[
        Flag | None, param("Go on with a chat's last turn. Left out: if it is the assistant's")
    ] = None
    reasoning_effort: Annotated[
        Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None, param("Goes to the chat template")
    ] = None
    steer_reasoning: Annotated[Flag, param("Controls act on a chat's reasoning too")] = False
    parallel_tool_calls: Annotated[Flag | None, param("If false, a reply ends after its first call")] = None
    cache_salt: Annotated[Text | None, param("Only requests with equal salts share cached KV blocks")] = None
    _fallbacks = FALLBACKS | {"top_k": DEFAULT_TOP_K}
