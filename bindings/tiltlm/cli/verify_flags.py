"""The command-line flags of `Verify`, and their conversion to that control as a JSON object."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tiltlm.cli.flags import drop_none, flag_name
from tiltlm_engine.base.errors import TiltError

PACKAGED_HEAD = "sentiment"
HEAD_SUFFIXES = ".safetensors", ".pt", ".pth"


@dataclass
class VerifyFlags:
    verify: Annotated[
        str | None,
        Option(
            metavar="JUDGE",
            help="Draw failing samples again. A text classifier, a head's file, or 'sentiment' for the packaged head.",
        ),
    ] = None
    verify_label: Annotated[str | None, Option(help="The judge's label. Default: --sentiment's or --label's.")] = None
    min_score: Annotated[float | None, Option(help="The lowest probability of that label that passes.")] = None
    attempts: Annotated[int | None, Option(help="The most draws of each sample, up to 64.")] = None

    def controls(self) -> list[dict[str, Any]]:
        if self.verify is None:
            if given := drop_none(vars(self)):
                raise TiltError(f"{flag_name(next(iter(given)))} needs --verify")
            return []
        path = Path(self.verify).expanduser()
        kind = "head" if path.is_file() or path.suffix.lower() in HEAD_SUFFIXES else "classifier"
        judge = {} if self.verify == PACKAGED_HEAD else {kind: self.verify}
        fields = {"label": self.verify_label, "min_score": self.min_score, "attempts": self.attempts}
        return [{"type": "verify", **judge, **drop_none(fields)}]
