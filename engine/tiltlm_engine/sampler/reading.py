"""Brings a draw's results to the host, at once or a step later. By then some of its rows may have left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.controls.executor import Executor
from tiltlm_engine.requests.batch import Drawing, Sampled
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.sampler.groups import Group
from tiltlm_engine.sampler.logprobs import read_reports
from tiltlm_kernels.transfer import start_download


@dataclass(frozen=True)
class Unread:
    group: Group
    executor: Executor | None
    tensors: list[Tensor]  # the tokens; and for the rows that ask, the five of `report_tensors` and the draw's notes


def start_reading(
    slots: Slots, rows: np.ndarray, parts: Sequence[Unread]
) -> Callable[[], tuple[np.ndarray, np.ndarray, dict[int, Drawn]]]:
    """Gives the wait for those `rows` that still expect a token, with their tokens and their reports."""
    wait = start_download([tensor for part in parts for tensor in part.tensors])

    def read() -> tuple[np.ndarray, np.ndarray, dict[int, Drawn]]:
        arrays, tokens, reports = iter(wait()), [rows[:0]], dict[int, Drawn]()
        for part in parts:
            own, *reported = (next(arrays) for _ in part.tensors)
            tokens.append(own)
            reports |= _reports(slots, part, reported) if reported else {}
        return *_expected(slots, rows, np.concatenate(tokens)), reports

    return read


def tokens_alone(slots: Slots, rows: np.ndarray, ids: Tensor) -> Drawing:
    """`ids` are what an `Ending` drew."""
    wait = start_download([ids])
    return Drawing(rows, lambda: Sampled(*_expected(slots, rows, *wait()), {}, {}, {}), urgent=False)


def _expected(slots: Slots, rows: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    waiting = slots.unread[rows] > 0
    return rows[waiting], tokens[waiting]


def _reports(slots: Slots, part: Unread, arrays: list[np.ndarray]) -> dict[int, Drawn]:
    asking = part.group.asking
    reports = {slot: drawn for slot, [drawn] in zip(asking, read_reports(part.group.requests, arrays[:5]), strict=True)}
    if part.executor and arrays[5:]:
        for slot, notes in zip(asking, arrays[5].tolist(), strict=True):
            if slots.unread[slot]:
                reports[slot] = part.executor.annotate(slot, reports[slot], notes)
    return reports
