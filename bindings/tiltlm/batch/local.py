"""Runs a job's tasks on this machine."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tiltlm.batch.tasks import Record, Task, as_request
from tiltlm.engine import Engine, completed, core_of
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import reads_prompt
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Completion

Controls = list[dict[str, Any]]
Fit = Callable[[Controls, Engine], Controls]  # the flags' controls, as this model can run them


class Local:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def settle(self, controls: Controls, fit: Fit) -> tuple[str, Controls]:
        """The dtype and the default controls. Raises what those would raise for every row."""
        controls = fit(controls, self._engine)
        check_controls(self._engine, controls)
        return str(self._engine.dtype).removeprefix("torch."), controls

    def is_busy(self) -> bool:
        return self._engine.has_work

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        pending: dict[int, Task] = {}
        places = itertools.count()

        def requests() -> Iterator[Request | Completion | None]:
            for task in tasks:
                if task:
                    pending[next(places)] = task
                yield as_request(task.fields, task.fault) if task else None

        for place, completions in completed(self._engine, requests()):
            yield pending.pop(place), [completion.to_dict() for completion in completions]

    def fault(self, task: Task) -> RequestError | None:
        """Why it would be refused, found without generating."""
        request = as_request(task.fields, task.fault)
        if isinstance(request, Completion):
            return request.error
        try:
            core_of(self._engine).prepare(request)
        except RequestError as error:
            return error
        return None


def check_controls(engine: Engine, controls: Controls) -> None:
    made = Request("", controls=controls).controls  # type: ignore[arg-type]
    fixed = [control for control in made if not reads_prompt(control)]
    if fixed:
        core_of(engine).prepare(Request([0], max_tokens=1, controls=fixed))
