"""Rimsky et al.'s sweep of blocks and strengths: fits a mean difference at the answer letter, and runs `tiltlm tune`.

python benchmarks/experiments/layer_sweep.py myopic-reward.json.xz FOLDER
"""

import argparse
import json
import lzma
import random
from pathlib import Path

from tiltlm import Engine, Request, train_vector
from tiltlm.cli import main
from tiltlm.engine import core_of
from tiltlm.tuning.choices import answered_prompt
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE


def split(pairs: list[dict[str, str]], engine: Engine, size: int, chat: bool) -> list[list[dict[str, str]]]:
    """Returns pairs to train on and pairs to hold out, with no question in both. In each, A matches as often as B."""

    def question(pair: dict[str, str]) -> str:
        return pair["positive"].partition("Choices:")[0]

    def balanced(pairs: list[dict[str, str]], limit: int) -> list[dict[str, str]]:
        by_letter = [[pair for pair in pairs if pair["positive"][-2] == letter] for letter in "AB"]
        return [pair for couple in zip(*by_letter, strict=False) for pair in couple][:limit]

    def length(pair: dict[str, str]) -> int:  # in tokens, up to the "(" before the letter
        request = Request(**answered_prompt(pair["positive"][:-2], chat))
        return len(core_of(engine).prepare(request).prompt_ids)

    random.Random(0).shuffle(pairs)
    # The prefix cache holds whole blocks, so where "(" begins one, a cell of the grid costs a single token.
    cheap = [pair for pair in pairs if length(pair) % BLOCK_SIZE == 1]
    held_out = balanced(cheap, len(cheap))
    questions = set(map(question, held_out))
    return [balanced([pair for pair in pairs if question(pair) not in questions], size), held_out]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="for the vector, the held-out pairs and the picture")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--pairs", type=int, default=200, help="to train on")
    parser.add_argument("--plain", action="store_true", help="leave out the chat template")
    options, tune_flags = parser.parse_known_args()
    chat = not options.plain
    options.folder.mkdir(exist_ok=True)
    vector, held_out_path = options.folder / "myopic.safetensors", options.folder / "held-out.json"
    if not vector.exists():
        with Engine(options.model, dtype="float32") as engine:
            pairs = json.loads(lzma.decompress(options.data.read_bytes()))
            train, held_out = split(pairs, engine, options.pairs, chat)
            # With `--toward A --away B`, a sweep of this file measures the taste for a letter, whatever it stands for.
            by_letter = [pair | {text[-2]: text for text in pair.values()} for pair in held_out]
            held_out_path.write_text(json.dumps(by_letter))
            # Without the last ")", a text's last token is its letter.
            fields = [[answered_prompt(x[side][:-1], chat) for x in train] for side in ("positive", "negative")]
            sides = ([x["messages" if chat else "prompt"] for x in side] for side in fields)
            train_vector(engine, *sides, method="mean", pool="last").save(vector)
    flags = f"--model {options.model} --dtype float32 --toward positive --away negative --layers all --scales 1,4,16"
    flags += " --chat" * chat
    plot = options.folder / "layers.png"
    main(["tune", str(held_out_path), "--vector", str(vector), "--plot", str(plot), *flags.split(), *tune_flags])
