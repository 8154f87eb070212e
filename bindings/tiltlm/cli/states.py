"""The `tiltlm states` command: writes blocks' outputs for a file of texts, as safetensors."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tiltlm.cli.flags import Chat, EngineFlags, with_flag_groups
from tiltlm.cli.terminal import errors, printable, show_stages
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import check_output

FORMAT = "tiltlm-states"
TEXTS_AT_ONCE = 256  # between updates of the progress bar


@with_flag_groups
def states(
    path: Annotated[Path, Argument(metavar="TEXTS", help="A text a line, or a table.")],
    output: Annotated[Path, Option("--output", "-o", help="A .safetensors file.")],
    engine: EngineFlags,
    layer: Annotated[
        list[int] | None, Option(help="A block, from the end if negative. Repeatable. Default: all.")
    ] = None,
    pool: Annotated[str | None, Option(metavar="mean|last", help="Default: each token's states.")] = None,
    text_column: Annotated[str | None, Option(help="A table's column of texts.")] = None,
    chat: Chat = False,
) -> None:
    """Write the hidden states of a file of texts."""
    import torch

    from tiltlm.engine import check_states_size, core_of
    from tiltlm.training.data import TEXT_COLUMNS, read_texts
    from tiltlm_engine.base.asset_file import read_format, save_asset_file
    from tiltlm_engine.base.fields import check
    from tiltlm_engine.requests.prompt_states import Pool
    from tiltlm_engine.requests.request import hidden_states_request

    pooling: Any = check("--pool", pool, Pool)
    check_output(output, "a file of hidden states", lambda old: read_format(old) == FORMAT)
    texts = read_texts(path, text_column, (*TEXT_COLUMNS, "prompt"))
    with engine.load() as llm, show_stages() as stages:
        core, token_ids = core_of(llm), list[list[int]]()
        for number, text in enumerate(texts, 1):
            try:
                request = core.prepare(hidden_states_request([{"role": "user", "content": text}] if chat else text))
            except RequestError as error:
                raise TiltError(f"text {number:,} of {path}: {error}") from None
            token_ids.append(request.prompt_ids)
        wanted, lengths = core.read_hidden_states(request, layer or None, pooling), list(map(len, token_ids))
        shape = len(texts) if pool else sum(lengths), len(wanted.layers), wanted.shape[-1]
        check_states_size([shape])
        rows = (result := torch.empty(shape)).split(1 if pool else lengths)  # a view for each text
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            part = llm.hidden_states(token_ids[start : start + TEXTS_AT_ONCE], wanted.layers, pooling)
            for row, text_states in zip(rows[start : start + TEXTS_AT_ONCE], part, strict=True):
                row.copy_(text_states if pool else text_states.transpose(0, 1))
            stages.advance("reading", len(part), len(texts))
    tensors = {"hidden_states": result, "token_ids": [x for ids in token_ids for x in ids], "lengths": lengths}
    save_asset_file(output, FORMAT, tensors, model=engine.model, layers=json.dumps(wanted.layers), pool=pool or "none")
    errors.print(printable(f"wrote {list(shape)} states of {len(texts):,} texts to {output}"))
