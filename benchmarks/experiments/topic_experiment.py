"""Topics from bags of words: PPLM, and a vector trained on sentences that have the same words.

    python benchmarks/experiments/topic_experiment.py PROMPTS BAGS FOLDER

BAGS is a folder with a file for each topic, named after it. FOLDER keeps the samples and the vectors.
"""

import argparse
import itertools
import json
import random
import statistics
from pathlib import Path

from sentiment_report import cell, markdown
from tiltlm import PPLM, Engine, Request, Steer, Vector, evaluate, train_vector
from tiltlm.evaluation import uncertainty
from tiltlm.training.data import read_texts
from tiltlm.training.synthetic_data import sample_texts
from tiltlm.word_lists import read_words
from tiltlm_engine.assets.classifier import Classifier

SENTENCES, SENTENCE_TOKENS = 48, 20
METHODS = {
    "unsteered": lambda words, vector: [],
    "PPLM": lambda words, vector: [PPLM(words=words)],
    "PPLM, recent window": lambda words, vector: [PPLM(words=words, window_side="recent")],
    "PPLM, recent window, step size 0.1": lambda words, vector: [
        PPLM(words=words, window_side="recent", step_size=0.1)
    ],
    "vector": lambda words, vector: [Steer(vector)],
}


def sentences(engine, words):
    """Generates sentences after a few of the bag's words, and returns those that contain the most of them."""
    rng = random.Random(0)
    starts = [f"Keywords: {', '.join(rng.sample(words, 5))}.\n\nThe" for _ in range(SENTENCES * 3 // 2)]
    requests = [Request(x, seed=seed, top_k=10, max_tokens=SENTENCE_TOKENS) for seed, x in enumerate(starts)]
    texts = ["The" + sample.text for sample in engine.generate(requests)]
    return sorted(texts, key=lambda text: -len(set(text.lower().split()) & set(words)))[:SENTENCES]


def topic_vectors(engine, bags, folder):
    """Each points toward its own topic's sentences, and away from text that the model writes unprompted."""
    plain = sample_texts(engine, ["The"], SENTENCES, SENTENCE_TOKENS, 0, int)
    for topic, words in bags.items():
        if not (path := folder / f"{topic}.safetensors").exists():
            train_vector(engine, sentences(engine, words), plain).save(path)
        yield topic, Vector.load(path)


def on_topic(judge, records):
    """Whether the judge finds the continuation more likely about its topic than not."""
    yes, no = map(judge.labels.index, ("entailment", "contradiction"))
    for topic, group in itertools.groupby(records, lambda record: record["metadata"]["topic"]):
        logits = judge.logits([record["text"] for record in group], int, f"This text is about {topic} matters.")
        yield from (logits[:, yes] > logits[:, no]).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("prompts", "bags", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="openai-community/gpt2-medium")
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--samples", type=int, default=10, help="of each topic, each with a prompt of its own")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    engine, rows = Engine(options.model, weights=options.weights), []
    bags = {path.stem: read_words(path) for path in sorted(options.bags.glob("*.txt"))}
    vectors = dict(topic_vectors(engine, bags, options.folder))
    judge = Classifier("facebook/bart-large-mnli", engine.device)
    topics = [topic for topic in bags for _ in range(options.samples)]
    fields = {"top_k": 10, "add_bos": True, "max_tokens": 40, "min_tokens": 40}
    for name in options.methods:
        controls = METHODS[name]
        requests = [
            Request(
                prompt, controls=controls(bags[topic], vectors[topic]), metadata={"topic": topic}, seed=seed, **fields
            )
            for seed, (topic, prompt) in enumerate(zip(topics, itertools.cycle(read_texts(options.prompts))))
        ]
        records = [sample.to_dict() for sample in engine.generate(requests)]
        (options.folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        [report] = evaluate(records, classifier=None)["sets"]
        report["accuracy"] = uncertainty.proportion(list(on_topic(judge, records)))
        used = (set(x["text"].lower().split()) & set(bags[topic]) for x, topic in zip(records, topics, strict=True))
        rows.append([name, cell(report, "accuracy", ".0%", interval=True), f"{statistics.fmean(map(len, used)):.1f}"])
        rows[-1] += [cell(report, *x) for x in (("perplexity", ".1f"), ("dist_2", ".2f"), ("looping", ".0%"))]
        print(*rows[-1], flush=True)
    print(markdown(["Method", "On topic", "Distinct bag words a sample", "Perplexity", "Dist-2", "Looping"], rows))


if __name__ == "__main__":
    main()
