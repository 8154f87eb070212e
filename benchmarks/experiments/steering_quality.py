"""What NIWF and PPMI do to GPT-2's text: loops, topical tokens and perplexity. It runs `tiltlm batch`.

    python benchmarks/experiments/steering_quality.py CORPUS FOLDER

FOLDER keeps the index, the requests and the samples. Finished runs in it are reused.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prompts import SPECIFICITY_PROMPTS, TOPICS
from tiltlm import PPMI, Corpus, Scope
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.text.vocabulary import Vocabulary

MODEL = "openai-community/gpt2"


def conditions(index, context):
    niwf, ppmi = {"type": "niwf"}, {"type": "ppmi", "corpus": str(index), "context": [context]}
    strong = niwf | {"strength": 1}
    return {
        "unsteered": [],
        "NIWF": [niwf],
        "NIWF, strength 1": [strong],
        "NIWF, strength 1, on the corpus": [strong | {"corpus": str(index)}],
        "PPMI": [ppmi],
        "NIWF, strength 1, and PPMI": [strong, ppmi],
    }


def tiltlm(*arguments):
    subprocess.run([sys.executable, "-m", "tiltlm", *map(str, arguments)], check=True)


def run_samples(folder, index, per_prompt):
    rows = [
        {"prompt": prompt, "controls": controls, "metadata": {"condition": name, "context": context}}
        for _ in range(per_prompt)
        for prompt, context in SPECIFICITY_PROMPTS
        for name, controls in conditions(index, context).items()
    ]
    requests, output = folder / "requests.jsonl", folder / "samples.jsonl"
    requests.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if not output.exists() or len(output.read_text().splitlines()) != len(rows):
        tiltlm("batch", requests, "-o", output, "--overwrite", "--seed", 0, "--model", MODEL)
    return sorted(map(json.loads, output.read_text().splitlines()), key=lambda sample: sample["id"])


@torch.inference_mode()
def perplexities(judge, tokenizer, samples):
    """Of each continuation, given its prompt."""
    for start in range(0, len(samples), 20):
        batch = samples[start : start + 20]
        rows = [torch.tensor(tokenizer.encode(sample["prompt"]) + sample["token_ids"]) for sample in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(judge.device)  # causal, so no mask
        for sample, row, logits in zip(batch, rows, judge(ids, use_cache=False).logits, strict=True):
            first = sample["prompt_tokens"]
            yield math.exp(torch.nn.functional.cross_entropy(logits[first - 1 : len(row) - 1].cpu(), row[first:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--per-prompt", type=int, default=10, help="samples of each prompt and condition")
    parser.add_argument("--judge", default="openai-community/gpt2-large", help="a model with GPT-2's tokenizer")
    parser.add_argument("--judged", type=int, default=100, help="samples of each condition that the judge scores")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    index = arguments.folder / "corpus.safetensors"
    if not index.exists():
        tiltlm("corpus", "build", arguments.corpus, "-o", index, "--model", MODEL)
    samples = run_samples(arguments.folder, index, arguments.per_prompt)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    corpus, vocabulary = Corpus.load(index), Vocabulary(tokenizer)
    scope = Scope(vocabulary, Assets(vocabulary))
    topical = {context: PPMI(corpus, context).bias_row(scope) > 1 for context in TOPICS.values()}
    judge = AutoModelForCausalLM.from_pretrained(arguments.judge).to("cuda" if torch.cuda.is_available() else "cpu")
    print("| Control | Samples | Loop | Distinct topical tokens | Perplexity, mean | median |\n" + "|---" * 6 + "|")
    for name in conditions(index, ""):
        group = [sample for sample in samples if sample["metadata"]["condition"] == name]
        loops = sum(len(set(sample["token_ids"])) < len(sample["token_ids"]) / 2 for sample in group)
        on_topic = statistics.mean(
            int(topical[s["metadata"]["context"]][list(set(s["token_ids"]))].sum()) for s in group
        )
        scores = list(perplexities(judge, tokenizer, group[: arguments.judged]))
        perplexity = f"{statistics.mean(scores):.1f} | {statistics.median(scores):.1f}"
        print(f"| {name} | {len(group)} | {loops} | {on_topic:.2f} | {perplexity} |", flush=True)


if __name__ == "__main__":
    main()
