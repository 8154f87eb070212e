"""The fast path's scheduler: which rows run, which of their tokens, and in which pages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from tiltlm_engine.job import Job
from tiltlm_engine.model.attention import Attention, Span
from tiltlm_engine.model.cache import PAGE, PagedCache, pages_for
from tiltlm_engine.model.decoder import Decoder
from tiltlm_engine.model.output_head import Logits, OutputHead
from tiltlm_engine.model.runner import check_fits
from tiltlm_engine.row import Row


@dataclass
class _Held:
    owed: int  # pages promised to the row and not yet taken
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens


@dataclass
class _SharedPrompt:
    """The pages of all but a prompt's last token, kept until every sample has set out from them."""

    pages: list[int]
    samples_left: int


class FastPath:
    """A row is promised all its pages when it is admitted, so none is ever evicted; it takes them as it grows."""

    def __init__(self, decoder: Decoder, head: OutputHead, memory: int, most_pages: int, prefill_tokens: int) -> None:
        self._decoder, self._head, self._prefill_tokens = decoder, head, prefill_tokens
        like, shape = decoder.embedding, (len(decoder.layers), decoder.kv_heads, decoder.head_dim)
        self._page_bytes = 2 * PAGE * shape[0] * shape[1] * shape[2] * like.element_size()
        self._cache = PagedCache(min(memory // self._page_bytes, most_pages), *shape, like.dtype, like.device)
        self._held: dict[Row, _Held] = {}
        self._prompts: dict[Job, _SharedPrompt] = {}
        self.cache_bytes_total = self._cache.pages * self._page_bytes
        self.prompt_tokens = 0

    @property
    def cache_bytes_used(self) -> int:
        return (self._cache.pages - self._cache.free_pages) * self._page_bytes

    def check(self, job: Job) -> None:
        copied = job.request.n > 1 and (len(job.prompt_ids) - 1) % PAGE > 0
        check_fits((pages_for(job.most_cached) + copied) * self._page_bytes, self.cache_bytes_total)

    def admit(self, waiting: Iterable[Job], room: int) -> list[Row]:
        spare = self._cache.free_pages - sum(held.owed for held in self._held.values())
        rows: list[Row] = []
        for job in waiting:  # strictly in order, so that a long request cannot starve
            while job.waiting:
                shared = (len(job.prompt_ids) - 1) // PAGE if job.started else 0
                needed = pages_for(job.most_cached) - shared
                if len(rows) == room or needed > spare:
                    return rows
                spare -= needed
                rows.append(Row.next_of(job))
                self._held[rows[-1]] = _Held(needed)
        return rows

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Logits | None]:
        spans = self._schedule(rows)
        tokens: list[int] = []
        due: dict[Row, int] = {}
        for row, span in spans.items():
            tokens += row.tokens[span.start : span.end]
            if span.end == len(row.tokens):
                due[row] = len(tokens) - 1

        decoder, device = self._decoder, self._decoder.embedding.device
        attention = Attention(self._cache, list(spans.values()), decoder.heads, {x.window for x in decoder.layers})
        wanted = torch.tensor(list(due.values()), dtype=torch.int64, device=device)
        hidden = decoder.hidden_states(torch.tensor(tokens, device=device), attention, wanted)
        logits = self._head(hidden) if due else None

        for row, span in spans.items():
            self._held[row].cached = span.end
            job = row.job
            self.prompt_tokens += span.length if span.end <= len(job.prompt_ids) else 0
            if row.index == 0 and job.request.n > 1 and span.end == len(job.prompt_ids):
                pages = self._cache.share(span.pages[: pages_for(span.end - 1)])
                self._prompts[job] = _SharedPrompt(pages, job.request.n - 1)
        return list(due), logits

    def release(self, row: Row) -> None:
        self._cache.give_back(self._held.pop(row).pages)

    def forget(self, job: Job) -> None:
        if prompt := self._prompts.pop(job, None):
            self._cache.give_back(prompt.pages)

    def _schedule(self, rows: Sequence[Row]) -> dict[Row, Span]:
        """Every decoding row's next token, then as much of the prompts as one step's budget allows."""
        lengths: dict[Row, int] = {}
        budget = self._prefill_tokens
        for row in rows:
            held = self._held[row]
            if row.index and not (held.pages or self._set_out(row)):
                continue
            length = len(row.tokens) - held.cached
            if length > 1:
                length = min(length, budget)
                budget -= length
            if length:
                lengths[row] = length

        short = {row: pages_for(self._held[row].cached + n) - len(self._held[row].pages) for row, n in lengths.items()}
        fresh = self._cache.take(sum(short.values()))
        spans = {}
        for row in sorted(lengths, key=lambda row: lengths[row] > 1):
            held = self._held[row]
            held.pages += [fresh.pop() for _ in range(short[row])]
            held.owed -= short[row]
            spans[row] = Span(held.pages, held.cached, lengths[row])
        return spans

    def _set_out(self, row: Row) -> bool:
        """Give a later sample the first one's prefill, once there is one. It then runs only the last token."""
        prompt, held = self._prompts.get(row.job), self._held[row]
        if prompt is None:
            return False
        held.cached = len(row.job.prompt_ids) - 1
        held.pages = self._cache.share(prompt.pages[: held.cached // PAGE])
        if held.cached % PAGE:
            held.pages.append(self._cache.copy(prompt.pages[-1]))
            held.owed -= 1
        prompt.samples_left -= 1
        if not prompt.samples_left:
            self.forget(row.job)
        return True
