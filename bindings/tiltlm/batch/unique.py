"""`batch --unique`: holds back each row that has a near-duplicate of an earlier text, and draws that sample again."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tiltlm.batch.duplicates import TextSet
from tiltlm.batch.tasks import Record, Task, row_seed

MAX_DRAWS = 8  # of one sample. The last is kept, and marked as a duplicate
Results = Iterator[tuple[Task, list[Record]]]


class UniqueRunner:
    """Wraps a runner's `run`. The check is the driver's, so it sees every worker's texts."""

    def __init__(self, run: Callable[[Iterable[Task | None]], Results], texts: TextSet) -> None:
        self._run, self._texts = run, texts
        self._redraws: deque[Task] = deque()
        self._held: dict[int, tuple[Task, dict[int, Record | None]]] = {}  # by row: None for a sample that is redrawn

    def run(self, tasks: Iterable[Task | None]) -> Results:
        """Yields each task with its records, once all of them are settled."""
        remaining = iter(tasks)
        while True:  # a runner stops reading at the input's end, and the last rows may need redraws after that
            for task, records in self._run(self._with_redraws(remaining)):
                if settled := self._settle(task, records):
                    yield settled
            if not self._redraws:
                return

    def _with_redraws(self, tasks: Iterator[Task | None]) -> Iterator[Task | None]:
        while (task := self._redraws.popleft() if self._redraws else next(tasks, False)) is not False:
            yield task  # type: ignore[misc]

    def _settle(self, task: Task, records: list[Record]) -> tuple[Task, list[Record]] | None:
        """Takes a row's samples or one redraw. Returns the row and its records if no redraw is left to wait for."""
        number = task.row.number
        if task.redraw and number not in self._held:  # another of its redraws has failed the row
            return None
        first_task, samples = self._held.pop(number, (task, {}))
        if not records or "error" in records[0]:
            return first_task, records
        for record in records:
            index, draws = task.redraw or (record["index"], 1)
            if index in first_task.written_samples:
                continue
            samples[index] = record | {"index": index}
            if not record["text"].strip() or self._texts.add(record["text"]):
                continue
            if draws < MAX_DRAWS and _draws_differ(task.fields):
                fields = task.fields | {"n": 1, "seed": row_seed(record["seed"], index)}
                self._redraws.append(replace(task, fields=fields, redraw=(index, draws + 1)))
                samples[index] = None
            else:
                samples[index] = record | {"index": index, "duplicate": True}
        if None in samples.values():
            self._held[number] = first_task, samples
            return None
        return first_task, [record for record in samples.values() if record]


def _draws_differ(fields: Record) -> bool:
    """Whether another seed can give another sample, without breaking the request's own promise of unique starts."""
    return (
        fields.get("temperature") != 0 and (fields.get("num_beams") or 1) == 1 and not fields.get("unique_first_token")
    )
