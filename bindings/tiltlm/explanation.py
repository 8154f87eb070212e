"""`tiltlm explain`: how each control changes the next token's distribution."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiltlm.engine import Engine, core_of
from tiltlm.figures import escape_unprintable, save_figure
from tiltlm_engine.controls.builtin import PPLM, Control
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.request import Request, effective_add_bos

UNSTEERED, ALL_CONTROLS = "unsteered", "together"


def explain_next_token(engine: Engine, request: Request, temperature: float, top: int) -> dict[str, Any]:
    """Returns the `top` next tokens' logprobs unsteered, at `temperature`, under each control, and under them all."""
    base = replace(request, controls=(), add_bos=effective_add_bos(request), temperature=1.0, num_beams=1, logprobs=0)
    conditions = {UNSTEERED: base, f"temperature {temperature:g}": replace(base, temperature=temperature)}
    conditions |= {
        name: replace(base, controls=[control]) for name, control in _name_controls(request.controls).items()
    }
    if len(request.controls) > 1:
        conditions[ALL_CONTROLS] = replace(base, controls=request.controls)
    by_condition = dict(zip(conditions, _next_token_logprobs(engine, list(conditions.values())), strict=True))
    chosen = {token for logprobs in by_condition.values() for token in list(logprobs)[:top]}
    ranks = {token: rank for rank, token in enumerate(by_condition[UNSTEERED])}
    tokens = [
        {
            "id": token,
            "text": core_of(engine).vocabulary.token_bytes(token).decode(errors="backslashreplace"),
            "logprobs": {name: logprobs.get(token) for name, logprobs in by_condition.items()},
        }
        for token in sorted(chosen, key=lambda token: ranks.get(token, len(ranks)))
    ]
    return {"model": core_of(engine).name, "conditions": list(conditions), "tokens": tokens}


def plot(report: Mapping[str, Any], path: Path) -> None:
    """Saves a plot of the tokens' logprobs, a line for each condition. It compares single controls, not their mix."""
    from matplotlib.figure import Figure

    tokens = report["tokens"]
    figure = Figure(figsize=(max(3 + 0.3 * len(tokens), 6), 4), layout="constrained")
    axes = figure.subplots()
    # Condition 0 is unsteered (black), 1 the same at another temperature (faint), and the rest one control each.
    for i, name in enumerate(name for name in report["conditions"] if name != ALL_CONTROLS):
        values = [token["logprobs"][name] for token in tokens]
        style = ["k.-", "k.--"][i] if i < 2 else "osD^v"[(i - 2) % 5] + ":"
        axes.plot([math.nan if x is None else x for x in values], style, label=name, alpha=0.45 if i == 1 else 1)
    labels = [escape_unprintable(token["text"].strip()) or repr(token["text"]) for token in tokens]
    axes.set_xticks(range(len(tokens)), labels, rotation=50, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_ylabel("Log-probability")
    title = f"The next token after “{report['prompt'][-60:]}” ({report['model'][-40:]})"
    axes.set_title(escape_unprintable(title), parse_math=False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center")
    save_figure(figure, path)


def _name_controls(controls: Sequence[Control]) -> dict[str, Control]:
    """Returns the controls by display name, numbered where several have the same type."""
    names = [type(control).__name__ for control in controls]
    for index, control in enumerate(controls):
        # PPLM's threshold may swap the sampled token for an unsteered one, which the logprobs do not show.
        if isinstance(control, PPLM) and control.threshold:
            names[index] += " before its threshold"
    return {name + f" {i + 1}" * (names.count(name) > 1): controls[i] for i, name in enumerate(names)}


def _next_token_logprobs(engine: Engine, requests: list[Request]) -> list[dict[int, float]]:
    """Returns each request's logprobs over the vocabulary, best first, for its first token that is not forced."""
    core, outbox = core_of(engine), list[Chunk]()
    step = core.generation.num_forced_bos  # an encoder-decoder may force its first tokens, and EOS as its last
    length = step + 1 + (core.generation.forced_eos is not None)
    prepared = [core.prepare(replace(request, max_tokens=length)) for request in requests]
    for item in prepared:
        vars(item.params).update(logprobs=core.vocabulary.size)  # past what a request may ask for
        core.add_request(item, outbox, streams=False)
    while any(item.num_unfinished for item in prepared):
        core.step()
    if error := next((chunk.error for chunk in outbox if chunk.error), None):
        raise error
    by_handle = {chunk.handle: dict(chunk.logprobs[step]) for chunk in outbox if chunk.logprobs}
    return [by_handle[item.handle] for item in prepared]
