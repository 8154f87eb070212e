"""A constraint compiled by llguidance, which then gives each step's mask."""

import functools
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import TokenMask
from tiltlm_engine.controls.constraint import trial
from tiltlm_engine.controls.constraint.sources import rewritten
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.sampling.bias import mask_words

KEPT_GRAMMARS, REASON_LENGTH = 32, 400
TRIED_FROM, TRIAL_SECONDS = 2048, 10  # characters. A shorter source cannot nest deeply enough to do harm
REASONS = {  # in place of llguidance's own, which are obscure or advise options that it alone has
    "NoExtension": "no text can meet it",
    "coerce_one_of": "a text might fit two branches of a oneOf; give each a required constant tag, or use anyOf",
    "limits.initial_lexer_fuel": "its regular expressions are too complex",
    "Current row": "over 2,000 alternatives are open; use an enum, an UPPERCASE terminal or left recursion for them",
}
Compiler = Callable[[str, str], Any]

_compilers: weakref.WeakKeyDictionary[Vocabulary, Compiler] = weakref.WeakKeyDictionary()
_reading_tokens = threading.Lock()


@dataclass(frozen=True)
class GrammarMatcher:
    inner: Any
    field: str
    words: int

    def next_mask(self, is_last: bool) -> TokenMask:
        mask = np.frombuffer(self.inner.compute_bitmask(), np.int32)[: self.words]
        if self.inner.is_error():
            raise _refusal(self.field, self.inner.get_error(), "control_failed")
        return TokenMask(mask, must_stop=self.inner.is_stopped())

    def advance(self, token: int) -> None:
        self.inner.consume_token(token)

    def copy(self) -> "GrammarMatcher":
        return replace(self, inner=self.inner.deep_copy())


def grammar_matcher(vocabulary: Vocabulary, eos: frozenset[int], field: str, source: str) -> GrammarMatcher:
    with _reading_tokens:
        if vocabulary not in _compilers:
            compiler = functools.partial(_compiled, _tokens(vocabulary, eos))
            _compilers[vocabulary] = functools.lru_cache(KEPT_GRAMMARS)(compiler)
    if isinstance(compiled := _compilers[vocabulary](field, source), str):
        raise _refusal(field, compiled)
    return GrammarMatcher(compiled, field, mask_words(logit_width(vocabulary.size)))


def _tokens(vocabulary: Vocabulary, eos: frozenset[int]) -> Any:
    from llguidance.hf import from_tokenizer

    if not eos:
        raise RequestError("controls", "a constraint needs an end-of-text token, and this model has none")
    try:
        return from_tokenizer(vocabulary.tokenizer, logit_width(vocabulary.tokenizer_size), sorted(eos))
    except ValueError as error:
        raise RequestError("controls", f"a constraint cannot work with this model's tokenizer: {error}") from None


def _compiled(tokens: Any, field: str, source: str) -> Any:
    """Or why it cannot be. llguidance works without Python's lock, so the steps go on meanwhile."""
    is_long = len(source) >= TRIED_FROM
    try:
        source = rewritten(field, source)
    except (ValueError, RecursionError) as error:
        return str(error) if isinstance(error, ValueError) else "it is nested too deeply"
    if is_long:
        command = [sys.executable, "-P", trial.__file__, field]
        try:
            if subprocess.run(command, input=source.encode(), capture_output=True, timeout=TRIAL_SECONDS).returncode:
                return "it is nested too deeply"
        except subprocess.TimeoutExpired:
            return f"it takes more than {TRIAL_SECONDS} seconds to compile"
    return trial.compiled(tokens, field, source)


def _refusal(field: str, reason: str, code: str = "invalid_request") -> RequestError:
    reason = next((ours for theirs, ours in REASONS.items() if theirs in reason), reason.partition("<backtrace>")[0])
    reason = reason.replace("<non-verbose/>", "").strip()[:REASON_LENGTH]
    return RequestError(field, f"{field} cannot be honoured: {reason}", code)
