"""Helpers that extract the docs' code blocks, and put tiny models in a hub cache under the names that they use."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
CAUSAL_MODELS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def parse_code_blocks(text):
    """Returns each fenced block's language and text. One marked `console` installs, and `text` is output."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def read_code_blocks(page):
    return parse_code_blocks((ROOT / page).read_text())


def split_commands(text):
    return [shlex.split(line) for line in text.replace("\\\n", "").splitlines()]


def make_hub_cache(folder, models):
    """Lays each name's folder out as Hugging Face's cache does. Returns the environment to use only it."""
    for name, source in models.items():
        repo_dir, commit = folder / f"models--{name.replace('/', '--')}", "a" * 40
        for part in ("refs", "snapshots"):
            (repo_dir / part).mkdir(parents=True)
        (repo_dir / "refs" / "main").write_text(commit)
        (repo_dir / "snapshots" / commit).symlink_to(source)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
