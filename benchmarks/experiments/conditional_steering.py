"""Steers only the replies on one topic, counts the replies that change on and off it, and draws the guide's pictures.

python benchmarks/experiments/conditional_steering.py benchmarks/experiments/held_out_questions.tsv --figures docs

A model wrote the questions. The probe's block and threshold come from the training pairs alone.
"""

import argparse
import random
from pathlib import Path

from matplotlib.figure import Figure

from tiltlm import Engine, Probe, Request, Steer, train_vector
from tiltlm.figures import save_figure
from tiltlm.training.data import read_labelled, read_texts

EXAMPLES = Path(__file__).parents[2] / "examples"
LABELS = "cooking", "other"


def chats(texts):
    return [[{"role": "user", "content": text}] for text in texts]


def plot_separation(report, title, path):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, rows, chosen = figure.subplots(), report["separation"], report["probe"]["layer"]
    for key, label in (("auc", "AUC"), ("accuracy", "Accuracy at the threshold")):
        axes.plot([row["layer"] for row in rows], [row[key] for row in rows], ".-", label=label)
    axes.axvline(chosen, color="black", linestyle="--", label=f"Suggested: block {chosen}")
    axes.set(title=title, xlabel="Block", ylabel="On held-out pairs", ylim=(0.5, 1.02))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    save_figure(figure, path)


def plot_readings(readings, probe, title, path):
    figure, jitter = Figure(figsize=(7, 2.8), layout="constrained"), random.Random(0)
    axes = figure.subplots()
    for row, values in enumerate(readings.values()):
        axes.scatter(values, [jitter.uniform(-0.25, 0.25) - row for _ in values], s=18, alpha=0.8)
    axes.axvline(probe.above, color="black", linestyle="--", label=f"Threshold, {probe.above:.1f}")
    axes.set_yticks([0, -1], [f"{label.capitalize()} ({len(values)})" for label, values in readings.items()])
    axes.set(title=title, xlabel=f"Mean reading over the prompt at block {probe.layer}", ylim=(-1.5, 0.5))
    axes.legend(loc="lower right")
    save_figure(figure, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="a table of held-out texts, labelled cooking or other")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--figures", type=Path, help="the folder for the pictures")
    args = parser.parse_args()
    engine, held_out = Engine(args.model), read_labelled(args.questions)
    pairs = [read_texts(EXAMPLES / "questions.tsv", label) for label in LABELS]
    assert not {text for text, _ in held_out} & {*pairs[0], *pairs[1]}
    topic = train_vector(engine, *map(chats, pairs), method="mean")
    casual = train_vector(engine, *(read_texts(EXAMPLES / f"{x}.txt") for x in ("casual", "formal")), method="mean")
    probe = Probe(topic, **topic.training["probe"])
    print(topic.training["probe"], topic.training["separation"][probe.layer], flush=True)

    direction, readings, summary = topic.directions[probe.layer], {}, []
    greedy = {"temperature": 0, "max_tokens": args.max_tokens}
    for label in LABELS:
        texts = [text for text, x in held_out if x == label]
        states = engine.hidden_states(chats(texts), [probe.layer], "mean")
        readings[label] = [float(x[0] @ direction / direction.norm()) for x in states]
        plain, steered = (
            engine.generate([Request(messages=chat, controls=controls, **greedy) for chat in chats(texts)])
            for controls in ([], [Steer(casual, when=probe)])
        )
        changed = [a.token_ids != b.token_ids for a, b in zip(plain, steered, strict=True)]
        for text, reading, a, b, differs in zip(texts, readings[label], plain, steered, changed, strict=True):
            print(
                f"[{label}, {reading:.1f}] {text}\n  {a.text!r}\n  {repr(b.text) if differs else 'the same'}",
                flush=True,
            )
        above = sum(x > probe.above for x in readings[label])
        summary.append(f"{label}: of {len(texts)}, {above} read above the threshold and {sum(changed)} changed")
    print(*summary, sep="\n")
    if args.figures:
        model = args.model.rpartition("/")[2]
        plot_separation(topic.training, f"Cooking against other questions, {model}", args.figures / "separation.png")
        plot_readings(readings, probe, f"New questions, {model}", args.figures / "readings.png")


if __name__ == "__main__":
    main()
