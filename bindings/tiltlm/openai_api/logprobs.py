"""Log-probabilities in OpenAI's two shapes."""

import itertools
from dataclasses import dataclass
from typing import Any

from tiltlm_engine.requests.prompt_scores import LOWEST
from tiltlm_engine.requests.results import Chunk, Completion
from tiltlm_engine.text.vocabulary import Vocabulary

Step = tuple[int, float, list[tuple[int, float]]]  # a token, its log-probability, and the best tokens in its place


@dataclass(frozen=True)
class LogprobShapes:
    vocabulary: Vocabulary

    def of_text(self, part: Chunk | Completion, offset: int) -> dict[str, Any]:
        return self._listed(part.token_ids, _steps(part), self.offsets(part.token_ids, offset)[:-1])

    def of_prompt(
        self, text: str, prompt_token_ids: list[int], prompt_logprobs: list[Any], prompt_top_logprobs: list[Any] | None
    ) -> dict[str, Any]:
        ids = prompt_token_ids
        steps = list(zip(ids, prompt_logprobs, prompt_top_logprobs or [[]] * len(ids), strict=True))[1:]
        *starts, end = self.offsets(ids, 0)
        # Counted from the end, since the text lacks any BOS or space that was put before it.
        listed = self._listed(ids, steps, [0, *(max(start + len(text) - end, 0) for start in starts[1:])])
        return listed | {name: [None, *listed[name]] for name in ("token_logprobs", "top_logprobs")}

    def of_chat(self, part: Chunk | Completion) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self.vocabulary.token_bytes(token))}

        steps = _steps(part)
        return {"content": [entry(x, own) | {"top_logprobs": [entry(*y) for y in best]} for x, own, best in steps]}

    def offsets(self, ids: list[int], start: int) -> list[int]:
        """Where each token begins, and where the last ends. A character is counted at its first byte."""
        lengths = (sum(byte & 0xC0 != 0x80 for byte in self.vocabulary.token_bytes(token)) for token in ids)
        return list(itertools.accumulate(lengths, initial=start))

    def _listed(self, ids: list[int], steps: list[Step], offsets: list[int]) -> dict[str, Any]:
        return {
            "tokens": list(map(self._name, ids)),
            "token_logprobs": [logprob for _, logprob, _ in steps],
            "top_logprobs": [{self._name(x): y for x, y in (*best, (token, own))} for token, own, best in steps],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        spelled = self.vocabulary.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _steps(part: Chunk | Completion) -> list[Step]:
    steps = zip(part.token_ids, part.token_logprobs or (), part.logprobs or (), strict=True)
    return [(token, max(LOWEST, logprob), best) for token, logprob, best in steps]
