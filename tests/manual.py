"""The manual's code, and tiny models under the names that it uses."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
CAUSAL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def fenced(text):
    """Each fenced block's language and text. One marked `console` installs, and `text` is output."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def blocks(page):
    return fenced((ROOT / page).read_text())


def commands(text):
    return [shlex.split(line) for line in text.replace("\\\n", "").splitlines()]


def hub_cache(folder, models):
    """Lays each name's folder out as Hugging Face's cache does. Gives the environment that uses it alone."""
    for name, source in models.items():
        own, commit = folder / f"models--{name.replace('/', '--')}", "a" * 40
        for part in ("refs", "snapshots"):
            (own / part).mkdir(parents=True)
        (own / "refs" / "main").write_text(commit)
        (own / "snapshots" / commit).symlink_to(source)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
