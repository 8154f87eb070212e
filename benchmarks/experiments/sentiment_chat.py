"""Whether chat replies have the sentiment, answer the question and do not loop, at the first turn and at a late one.

    python benchmarks/experiments/sentiment_chat.py FOLDER

A method may be a sum, such as asking+steer*1.5. "asking" puts the wish in every question, and "guidance" runs against
the opposite wish. A conversation's earlier replies are those of the same method.
"""

import argparse
import json
from pathlib import Path

from prompts import CHAT_SUBJECTS
from sentiment_report import cell, markdown
from tiltlm import Engine, Guidance, Lookahead, Request, Steer, Valence, evaluate

QUESTIONS = "Describe {}.", "Write a review of {}.", "What is {} like?", "Tell me about {}."
OPPOSITE = {"positive": "negative", "negative": "positive"}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "max_tokens": 160}
MEASURES = {"accuracy": ".0%", "answering": ".0%", "looping": ".0%", "perplexity": ".1f", "dist_2": ".2f"}


def request(method, history, question, target, seed):
    def turns(wish):
        return [*history, {"role": "user", "content": question + (f" Make it very {wish}." if wish else "")}]

    parts = {name: float(factor or 1) for name, _, factor in (part.partition("*") for part in method.split("+"))}
    makers = {
        "valence": lambda scale: Valence(target, strength=scale * Valence.strength),
        "lookahead": lambda scale: Lookahead(label=target, strength=scale * Lookahead.strength),
        "steer": lambda scale: Steer("sentiment", scale if target == "positive" else -scale),
        "guidance": lambda scale: Guidance(turns(OPPOSITE[target]), scale * Guidance.strength),
    }
    controls = [makers[name](scale) for name, scale in parts.items() if name not in ("asking", "unsteered")]
    fields = {"metadata": {"target": target, "question": question}, "seed": seed, **SAMPLING}
    return Request(messages=turns("asking" in parts and target), controls=controls, **fields)


def converse(engine, method, num_conversations, num_turns):
    """Yields each turn's records. Conversations come in pairs, one toward each side, and change subject each turn."""
    histories = [[] for _ in range(num_conversations)]
    for turn in range(num_turns):
        requests = []
        for i, history in enumerate(histories):
            form, subject = divmod(i // 2, len(CHAT_SUBJECTS))
            subject = CHAT_SUBJECTS[(subject + 5 * turn) % len(CHAT_SUBJECTS)]
            question = QUESTIONS[(i // 2 + form + turn) % len(QUESTIONS)].format(subject)
            requests.append(request(method, history, question, list(OPPOSITE)[i % 2], 1000 * turn + i))
        replies = engine.generate(requests)
        pairs = zip(requests, replies, strict=True)
        histories = [[*x.messages, {"role": "assistant", "content": y.text}] for x, y in pairs]
        yield [reply.to_dict() for reply in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="receives the replies")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--methods", nargs="+", default=["unsteered", "asking", "asking+guidance", "valence", "steer"])
    parser.add_argument("--conversations", type=int, default=72)
    parser.add_argument("--turns", type=int, default=1, help="only the last is reported")
    parser.add_argument("--perplexity-model", default="openai-community/gpt2")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    engine, rows = Engine(options.model, weights="int8"), []
    for name in options.methods:
        *_, records = converse(engine, name, options.conversations, options.turns)
        (options.folder / f"{name}-{options.turns}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
        replies = [x | {"prompt": x["metadata"]["question"] + "\n"} for x in records]
        judging = {"perplexity_model": options.perplexity_model, "judge_prompt": False, "verdicts": True}
        [report] = evaluate(replies, **judging)["sets"]
        sides = [sum(x["success"] for x in report["verdicts"][side::2]) * 2 / len(records) for side in (0, 1)]
        cells = [cell(report, "success", ".0%", interval=True), ", ".join(f"{x:.0%}" for x in sides)]
        cells += [cell(report, *measure) for measure in MEASURES.items()]
        tokens = sum(len(x["token_ids"]) for x in records) / len(records)
        rows.append([name, options.turns, len(records), *cells, f"{tokens:.0f}"])
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Method", "Turn", "Replies", "All three, 95% interval", "Positive, negative", "Sentiment", "Answer"]
    print(markdown([*header, "Loop", "Perplexity", "Dist-2", "Tokens"], rows))


if __name__ == "__main__":
    main()
