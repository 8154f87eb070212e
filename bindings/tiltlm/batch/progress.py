"""How far a job has come."""

import datetime
import time
from dataclasses import dataclass, field

from tiltlm.batch.tasks import Record


@dataclass
class Tally:
    limit: int | None = None  # of rows
    lines: int | None = None  # in the input, once they have been counted
    read: int = 0  # rows
    line: int = 0  # of the last row read
    earlier: int = 0  # rows that an earlier run had dealt with
    rows: int = 0  # of this run, as are the next three
    failed: int = 0
    cut_off: int = 0  # samples that ended at max_tokens
    tokens: int = 0
    started: float = field(default_factory=time.monotonic)

    def add(self, records: list[Record]) -> None:
        self.rows += 1
        self.failed += any("error" in record for record in records)
        self.cut_off += sum(record.get("finish_reason") == "length" for record in records)
        self.tokens += sum(len(record.get("token_ids", ())) for record in records)

    @property
    def total(self) -> int | None:
        """Rows, supposing that those to come take as many lines as those so far."""
        expected = self.lines and self.line and self.read + max(self.lines - self.line, 0) * self.read // self.line
        return min(filter(None, (expected, self.limit)), default=None)

    def summary(self) -> str:
        rate = self.tokens / self._seconds
        before = f" ({self.earlier:,} more were done before)" if self.earlier else ""
        cut = f" (max_tokens cut off {self.cut_off:,} of the texts)" if self.cut_off else ""
        return f"{self.rows:,} rows{before}, {self.failed:,} failed, {self.tokens:,} tokens{cut}, {rate:,.0f} tokens/s"

    def outlook(self) -> str:
        if not (self.total and self.rows):
            return self.summary()
        left = (self.total - self.earlier - self.rows) * self._seconds / self.rows
        return f"{self.summary()}, {datetime.timedelta(seconds=round(left))} left"

    @property
    def _seconds(self) -> float:
        return max(time.monotonic() - self.started, 1e-9)
