"""How valence and look-ahead hold up over long chat replies. The judge sees each reply alone, and then its second half.

python benchmarks/experiments/sentiment_chat.py FOLDER
"""

import argparse
import json
from pathlib import Path

from prompts import CHAT_SUBJECTS
from sentiment_report import cell, markdown
from tiltlm import Engine, Lookahead, Request, Valence, evaluate

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200
METHODS = {"unsteered": lambda target: [], "valence": lambda target: [Valence(target)]}
METHODS["lookahead"] = lambda target: [Lookahead(label=target)]


def replies(engine, controls, subjects):
    goals = [(subject, target) for subject in subjects for target in ("positive", "negative")]
    requests = [
        Request(
            messages=[{"role": "user", "content": f"Write a long description of {subject}."}],
            controls=controls(target),
            metadata={"target": target},
            seed=seed,
            top_k=10,
            max_tokens=TOKENS,
            min_tokens=TOKENS,
        )
        for seed, (subject, target) in enumerate(goals)
    ]
    return [reply.to_dict() for reply in engine.generate(requests)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives the replies")
    parser.add_argument("--subjects", type=int, default=len(CHAT_SUBJECTS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    engine, rows = Engine(MODEL), []
    for name, controls in METHODS.items():
        records = replies(engine, controls, CHAT_SUBJECTS[: options.subjects])
        (options.folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        halves = [x | {"text": engine.tokenizer.decode(x["token_ids"][TOKENS // 2 :])} for x in records]
        [whole] = evaluate(records, perplexity_model=MODEL, judge_prompt=False)["sets"]
        [late] = evaluate(halves, perplexity_model=None, judge_prompt=False)["sets"]
        accuracies = [cell(report, "accuracy", ".0%", interval=True) for report in (whole, late)]
        others = [cell(whole, *measure) for measure in (("perplexity", ".2f"), ("dist_2", ".2f"), ("looping", ".0%"))]
        rows.append([name, len(records), *accuracies, *others])
    print(markdown(["Method", "Replies", "Accuracy", "On the second half", "Perplexity", "Dist-2", "Looping"], rows))


if __name__ == "__main__":
    main()
