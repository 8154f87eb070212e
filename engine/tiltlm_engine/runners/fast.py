"""The fast path's scheduler: which rows run, which of their tokens, and in which pages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_engine.controls.lookahead.control import LookaheadPlan
from tiltlm_engine.controls.lookahead.executor import keep_winners, try_candidates
from tiltlm_engine.controls.pplm.control import PplmPlan
from tiltlm_engine.controls.pplm.rows import Member
from tiltlm_engine.controls.pplm.steps import Steering
from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, pages_for
from tiltlm_engine.models.attention import Attention, Span
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.output_head import Logits, OutputHead
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.requests.slots import Held
from tiltlm_engine.runners.base import check_fits
from tiltlm_engine.runners.graphs import Graphs
from tiltlm_engine.runners.replayed import check_graphs, replayed_states
from tiltlm_engine.scheduler.paged import Promises
from tiltlm_engine.scheduler.share import PplmBudget
from tiltlm_kernels import BiasRows
from tiltlm_kernels.transfer import upload

CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 512, 4096  # a step


@dataclass
class _SharedPrompt:
    """The pages of all but a prompt's last token, kept until every sample has set out from them."""

    pages: list[int]
    state_sum: Tensor
    samples_left: int


class FastPath:
    def __init__(
        self, decoder: Decoder, head: OutputHead, memory: int, most_pages: int, graphs: Graphs, backend: str
    ) -> None:
        self.decoder, self.head, self.graphs, self._backend = decoder, head, graphs, backend
        self._prefill_tokens = CPU_PREFILL_TOKENS if decoder.embedding.is_cpu else GPU_PREFILL_TOKENS
        like, shape = decoder.embedding, (len(decoder.layers), decoder.kv_heads, decoder.head_dim)
        self._page_bytes = 2 * PAGE * shape[0] * shape[1] * shape[2] * like.element_size()
        self._cache = PagedCache(min(memory // self._page_bytes, most_pages), *shape, like.dtype, like.device)
        self._steering = Steering(decoder, head, self._cache, graphs, backend)
        self._no_states = like.new_zeros(like.shape[1], dtype=torch.float32)
        self._held: dict[Row, Held] = {}
        self._promises = Promises(self._cache, self._held)
        self._prompts: dict[Job, _SharedPrompt] = {}
        self.cache_bytes_total = self._cache.pages * self._page_bytes
        self.prompt_tokens = 0
        if graphs.enabled and self._cache.pages:
            with torch.inference_mode():
                check_graphs(graphs, decoder, self._cache)

    @property
    def cache_bytes_used(self) -> int:
        steered = sum(layout.bytes for layout in {held.layout for held in self._held.values() if held.layout})
        return (self._cache.pages - self._cache.free_pages) * self._page_bytes + steered

    def check(self, job: Job) -> None:
        check_fits(self._promises.least_cache(job) * self._page_bytes, self.cache_bytes_total)

    def most_tokens(self, job: Job) -> int:
        return self._promises.most_tokens(job)

    def admit(self, waiting: Iterable[Job], room: int, budget: PplmBudget) -> list[Row]:
        rows = []
        for job, pages in self._promises.admit(waiting, room, budget):
            rows.append(Row.next_of(job))
            self._held[rows[-1]] = Held(pages, self._no_states)
        return rows

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Logits | None]:
        states: dict[Row, Tensor] = {}
        if tried := {row: self._held[row] for row in rows if self._held[row].trial}:
            self._grow({row: len(row.tokens) for row in tried})
            states = keep_winners(self._cache, tried)
        if spans := self._schedule(self._promises.renewed(rows)):
            states |= self._run(spans)
        if not states:
            return [], None
        due = sorted(states, key=lambda row: row.job.is_pplm)
        for row in due:
            self._held[row].state = states[row]
        return due, self.head(torch.stack([states[row] for row in due]))

    def steer(self, rows: Sequence[Row], logits: Logits) -> Logits:
        """The logits, followed by PPLM's steered ones for the last rows."""
        members = [
            Member(row, row.job.plan, held, held.state)
            for row in rows
            if isinstance(row.job.plan, PplmPlan) and (held := self._held[row]).state is not None
        ]
        return logits.followed_by(self._steering.step(members, logits.values[-len(members) :])) if members else logits

    def look_ahead(self, rows: Sequence[Row], logits: Tensor, bias: BiasRows, eos: frozenset[int]) -> Tensor:
        trying = {
            b: (row, row.job.plan, self._held[row])
            for b, row in enumerate(rows)
            if isinstance(row.job.plan, LookaheadPlan)
        }
        if trying:
            at, logits = upload(list(trying), logits.device), logits.float()
            logits[at] = try_candidates(
                self.decoder, self._cache, list(trying.values()), logits[at], bias.select(at), eos
            )
        return logits

    def branch(self, beams: Sequence[Row], children: Mapping[Row, Row]) -> None:
        """A child shares its parent's full pages. The first takes the page that is being filled, and others copy it."""
        cache, old = self._cache, {row: self._held.pop(row) for row in beams}
        promised = sum(held.owed for held in old.values()) - cache.free_pages
        for row in old.keys() - children.values():
            cache.give_back(old[row].pages)
        heirs = {parent: child for child, parent in reversed(list(children.items()))}
        for child, parent in children.items():
            pages, full = old[parent].pages, old[parent].cached // PAGE
            if heirs[parent] is not child:
                pages = cache.share(pages[:full]) + [cache.copy(page) for page in pages[full:]]
            self._held[child] = Held(0, self._no_states, pages, old[parent].cached)
        self._held[child].owed = promised + cache.free_pages  # only the search's sum matters

    def release(self, row: Row) -> None:
        self._cache.give_back(self._held.pop(row).pages)

    def forget(self, job: Job) -> None:
        if prompt := self._prompts.pop(job, None):
            self._cache.give_back(prompt.pages)

    def _run(self, spans: dict[Row, Span]) -> dict[Row, Tensor]:
        """One pass over the spans. Gives the newest final state of each row that is now due a token."""
        tokens: list[int] = []
        wanted: list[int] = []
        counts = []
        for row, span in spans.items():
            tokens += row.tokens[span.start : span.end]
            counts.append(max(_judged(row, span), int(span.end == len(row.tokens))))
            wanted += range(len(tokens) - counts[-1], len(tokens))

        decoder, device = self.decoder, self.decoder.embedding.device
        if self.graphs.enabled and len(wanted) == len(tokens) == len(spans):
            hidden = replayed_states(self.graphs, decoder, self._cache, tokens, list(spans.values()))
        else:
            attention = Attention(self._cache, list(spans.values()), decoder.heads, decoder.windows, self._backend)
            hidden = decoder.hidden_states(upload(tokens, device), attention, upload(wanted, device, torch.int64))

        newest = {}
        for (row, span), states in zip(spans.items(), hidden.split(counts), strict=True):
            held, job = self._held[row], row.job
            held.cached = span.end
            self.prompt_tokens += span.length if span.end <= len(job.prompt_ids) else 0
            if row.index == 0 and job.starts > 1 and span.end == len(row.tokens) and not row.drawn:
                pages = self._cache.share(span.pages[: pages_for(span.end - 1)])
                earlier = held.state_sum + states[:-1].sum(0, dtype=torch.float32)
                self._prompts[job] = _SharedPrompt(pages, earlier, job.starts - 1)
            if _judged(row, span):
                held.state_sum = held.state_sum + states.sum(0, dtype=torch.float32)
            if span.end == len(row.tokens):
                newest[row] = states[-1]
        return newest

    def _schedule(self, rows: Sequence[Row]) -> dict[Row, Span]:
        """Every decoding row's next token, then as much of the prompts as one step's budget allows."""
        lengths: dict[Row, int] = {}
        budget = self._prefill_tokens
        for row in rows:
            held = self._held[row]
            if row.index and not (held.pages or row.drawn or self._set_out(row)):
                continue
            length = len(row.tokens) - held.cached
            if length > 1:
                length = min(length, budget)
                budget -= length
            if length:
                lengths[row] = length

        self._grow({row: self._held[row].cached + length for row, length in lengths.items()})
        spans = {}
        for row in sorted(lengths, key=lambda row: lengths[row] > 1):
            spans[row] = Span(self._held[row].pages, self._held[row].cached, lengths[row])
        return spans

    def _grow(self, ends: dict[Row, int]) -> None:
        """Give each row the pages for so many tokens."""
        short = [
            self._held[row] for row, end in ends.items() for _ in range(pages_for(end) - len(self._held[row].pages))
        ]
        for held, page in zip(short, self._cache.take(len(short)), strict=True):
            held.pages.append(page)
            held.owed -= 1

    def _set_out(self, row: Row) -> bool:
        """Give a later sample the first one's prefill, once there is one. It then runs only the last token."""
        prompt, held = self._prompts.get(row.job), self._held[row]
        if prompt is None:
            return False
        held.cached, held.state_sum = len(row.job.prompt_ids) - 1, prompt.state_sum
        held.pages = self._cache.share(prompt.pages[: held.cached // PAGE])
        if held.cached % PAGE:
            held.pages.append(self._cache.copy(prompt.pages[-1]))
            held.owed -= 1
        prompt.samples_left -= 1
        if not prompt.samples_left:
            self.forget(row.job)
        return True


def _judged(row: Row, span: Span) -> int:
    """How many of the span's states enter the mean that the row's head sees: all or none."""
    plan = row.job.plan
    return span.length if plan and plan.aim and span.start >= row.job.first_judged else 0
