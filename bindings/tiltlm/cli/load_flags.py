"""The flags of `tiltlm bench` that put it under load."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, FiniteFloat, Json, PositiveFloat, TypeAdapter, ValidationError
from typer import Option

from tiltlm_engine.base.errors import TiltError

if TYPE_CHECKING:
    from tiltlm.bench.serving import Traffic

Rates = Annotated[set[PositiveFloat], Field(min_length=1)]
Goals = dict[Literal["ttft", "tpot", "e2el"], Annotated[FiniteFloat, Field(gt=0)]]
MixEntry = tuple[Annotated[float, Field(gt=0, le=1)], Json[list[Any] | dict[str, Any]]]


@dataclass
class LoadFlags:
    rate: Annotated[str | None, Option(metavar="N,N", help="Send so many requests a second; inf is all at once.")] = (
        None
    )
    url: Annotated[str | None, Option(help="With --rate, measure this running OpenAI-compatible server.")] = None
    num_prompts: Annotated[int, Option(min=1, max=100_000, help="Requests in a round, at each rate.")] = 100
    range_ratio: Annotated[float, Option(min=0, max=0.99, help="Lengths vary by this share, either way.")] = 0.5
    prompts: Annotated[Path | None, Option(help="Send this file's rows, in place of random prompts.")] = None
    mix: Annotated[
        list[str] | None, Option(metavar="SHARE:JSON", help="This share of requests has these controls. Repeatable.")
    ] = None
    goodput: Annotated[
        list[str] | None, Option(metavar="NAME:MS", help="A goal for ttft, tpot or e2el. Repeatable.")
    ] = None
    seed: Annotated[int, Option(min=0, help="For the times, the lengths and the mix.")] = 0

    def rates(self) -> list[float]:
        if self.rate is None:
            if self != LoadFlags():
                raise TiltError(
                    "--url, --num-prompts, --range-ratio, --prompts, --mix, --goodput and --seed need --rate"
                )
            return []
        message = f"--rate takes numbers above 0, such as 1,4 or inf, not {self.rate!r}"
        return sorted(_parsed(self.rate.replace(",", " ").split(), Rates, message))

    def goals(self) -> dict[str, float]:
        parts = (goal.partition(":") for text in self.goodput or () for goal in text.replace(",", " ").split())
        message = f"--goodput takes ttft, tpot or e2el with milliseconds, such as ttft:500, not {self.goodput}"
        return _parsed({name.lower(): most for name, _, most in parts}, Goals, message)

    def traffic(self, prompt_tokens: list[int], new_tokens: list[int], fields: dict[str, Any]) -> "Traffic":
        """`fields` are those of the requests that no --mix takes."""
        from tiltlm.bench.serving import Traffic

        if prompt_tokens[1:] or new_tokens[1:]:
            raise TiltError("with --rate, --prompt-tokens and --new-tokens each take one number, the mean")
        mix = [(share, fields | {"controls": controls}) for share, controls in map(_mix_entry, self.mix or ())]
        if (rest := 1 - sum(share for share, _ in mix)) < -1e-9:
            raise TiltError("the shares of --mix add up to more than 1")
        mix += [(rest, fields)] * (rest > 1e-9)
        return Traffic(
            self.num_prompts, prompt_tokens[0], new_tokens[0], self.range_ratio, mix, self._rows(), self.seed
        )

    def _rows(self) -> list[dict[str, Any]]:
        from tiltlm.batch.job import started
        from tiltlm.batch.reading import Source

        rows = list(itertools.islice(started(Source(self.prompts), None), self.num_prompts)) if self.prompts else []
        if faulty := next((row for row in rows if row.fault), None):
            raise TiltError(f"{self.prompts}, {faulty.place}: {faulty.fault}")
        return [{name: x for name, x in row.fields.items() if name not in ("id", "metadata")} for row in rows]


def _mix_entry(text: str) -> tuple[float, list[Any]]:
    message = f"""--mix takes a share and controls, such as 0.3:{{"type": "niwf"}}, not {text!r}"""
    share, controls = _parsed(text.split(":", 1), MixEntry, message)
    return share, controls if isinstance(controls, list) else [controls]


def _parsed(parts: Any, kind: Any, message: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(parts)
    except ValidationError:
        raise TiltError(message) from None
