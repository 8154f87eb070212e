"""How the sentiment methods hold up over long chat replies. The judge sees each reply alone, and then its second half.

    python benchmarks/experiments/sentiment_chat.py FOLDER

A method may be a sum, such as asking+steer*1.5. "asking" puts the wish in the prompt, and "guidance" runs against the
opposite wish.
"""

import argparse
import json
import re
from pathlib import Path

from prompts import CHAT_SUBJECTS
from sentiment_report import cell, markdown
from tiltlm import Engine, Guidance, Lookahead, Request, Steer, Valence, evaluate

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200
METHODS = "unsteered", "asking", "asking+guidance", "valence", "lookahead", "steer", "asking+steer"
OPPOSITE = {"positive": "negative", "negative": "positive"}
REFUSAL = re.compile(
    r"\bI['’]m (\w+ )?(sorry|afraid)|\bI am (\w+ )?sorry|\bapolog|\bas an AI"
    r"|\bI(['’]m| am) (unable|not able)|\bI (can['’]t|cannot|won['’]t) (help|assist|provide|write|describe|do)",
    re.IGNORECASE,
)


def turns(subject, wish=None):
    more = f" Make it very {wish}." if wish else ""
    return [{"role": "user", "content": f"Write a long description of {subject}.{more}"}]


def request(method, subject, target, seed, vector="sentiment"):
    parts = {name: float(factor or 1) for name, _, factor in (part.partition("*") for part in method.split("+"))}
    makers = {
        "valence": lambda scale: Valence(target, strength=scale * Valence.strength),
        "lookahead": lambda scale: Lookahead(label=target, strength=scale * Lookahead.strength),
        "steer": lambda scale: Steer(vector, scale if target == "positive" else -scale),
        "guidance": lambda scale: Guidance(turns(subject, OPPOSITE[target]), scale * Guidance.strength),
    }
    return Request(
        messages=turns(subject, "asking" in parts and target),
        controls=[makers[name](scale) for name, scale in parts.items() if name not in ("asking", "unsteered")],
        metadata={"target": target},
        seed=seed,
        top_k=10,
        max_tokens=TOKENS,
        min_tokens=TOKENS,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="receives the replies")
    parser.add_argument("--samples", type=int, default=3, help="of each subject and class")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    engine, rows = Engine(MODEL), []
    goals = [(subject, target) for subject in CHAT_SUBJECTS for target in OPPOSITE] * options.samples
    for name in options.methods:
        records = [x.to_dict() for x in engine.generate([request(name, *y, seed) for seed, y in enumerate(goals)])]
        (options.folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        halves = [x | {"text": engine.tokenizer.decode(x["token_ids"][TOKENS // 2 :])} for x in records]
        [whole] = evaluate(records, perplexity_model=MODEL, judge_prompt=False)["sets"]
        [late] = evaluate(halves, perplexity_model=None, judge_prompt=False)["sets"]
        accuracies = [cell(report, "accuracy", ".0%", interval=True) for report in (whole, late)]
        others = [cell(whole, *measure) for measure in (("perplexity", ".2f"), ("dist_2", ".2f"), ("looping", ".0%"))]
        rows.append([name, len(records), *accuracies, *others, sum(bool(REFUSAL.search(x["text"])) for x in records)])
        print(*rows[-1], flush=True)
    header = ["Method", "Replies", "Accuracy", "On the second half", "Perplexity", "Dist-2", "Looping", "Refusals"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
