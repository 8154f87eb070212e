"""The experiment of Gero et al., "Lightweight Decoding Strategies for Increasing Specificity", with our defaults too.

    python benchmarks/experiments/specificity_experiment.py CORPUS FOLDER [--sweep] [--other-corpus FILE]

It needs spaCy with en_core_web_sm. FOLDER keeps each condition's samples, which `tiltlm eval` reads, and is reused.
"""

import argparse
import functools
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import proxy_metrics
from noun_phrases import RULES, phrases, words
from prompts import SPECIFICITY_PROMPTS
from sentiment_report import markdown
from tiltlm import Engine, Request
from tiltlm.evaluation.diversity import distinct, entropy
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.uncertainty import rank_test
from tiltlm_engine.base.config import choose_device, choose_dtype
from tiltlm_engine.base.files import atomic_write

PRINTED_NIWF = {"type": "niwf", "corpus": "corpus", "form": "additive", "strength": 1, "once": False}
PRINTED_PPMI = {"type": "ppmi", "corpus": "corpus", "min_count": 1, "include_context": True, "once": False}
FIELDS = {
    "none": {},
    "temperature 1.7": {"temperature": 1.7},
    "NIWF": {"controls": [PRINTED_NIWF]},
    "PPMI": {"controls": [PRINTED_PPMI]},
    "our NIWF": {"controls": [{"type": "niwf", "strength": 1}]},
    "our PPMI": {"controls": [{"type": "ppmi", "corpus": "corpus"}]},
    "NIWF, log form": {"controls": [PRINTED_NIWF | {"form": "log"}]},
    "NIWF, English": {"controls": [PRINTED_NIWF | {"corpus": None}]},
    "NIWF, English, log form": {"controls": [PRINTED_NIWF | {"corpus": None, "form": "log"}]},
    "PPMI, once": {"controls": [PRINTED_PPMI | {"once": True}]},
    "NIWF, other corpus": {"controls": [PRINTED_NIWF | {"corpus": "other"}]},
    "PPMI, other corpus": {"controls": [PRINTED_PPMI | {"corpus": "other"}]},
}
PAPER = {  # Dist-1, Dist-2 and ent-2
    ("beam", "none"): (0.32, 0.54, 4.17),
    ("beam", "NIWF"): (0.55, 0.80, 4.69),
    ("beam", "PPMI"): (0.37, 0.67, 4.25),
    ("top-50", "none"): (0.58, 0.95, 5.17),
    ("top-50", "temperature 1.7"): (0.67, 0.98, 5.26),
    ("top-50", "NIWF"): (0.70, 0.97, 4.98),
    ("top-50", "PPMI"): (0.52, 0.87, 4.54),
}
ROWS = [*PAPER, *((decoding, name) for decoding in ("beam", "top-50") for name in ("our NIWF", "our PPMI"))]


@dataclass(frozen=True)
class Phrase:
    text: str
    label: str  # the topic


class Experiment:
    def __init__(self, options, nlp):
        self.options, self._nlp = options, nlp

    @functools.cached_property
    def engine(self):
        engine = Engine(self.options.model, dtype=self.options.dtype)
        for name, path in (("corpus", self.options.corpus), ("other", self.options.other_corpus)):
            if path:
                engine.register(name, path, kind="corpus")
        return engine

    def samples(self, name, beams, unique=True, seed=0):
        """Returns a condition's records, with their topics and phrases in `metadata`. `beams` 0 means top-k 50."""
        parts = [name, f"{beams} beams" if beams else "top-50"]
        parts += ["alike"] * (not unique) + [f"seed {seed}"] * bool(seed)
        path = self.options.folder / f"{'; '.join(parts)}.jsonl"
        if not path.exists():
            fields = {"n": 5, "max_tokens": 10, "unique_first_token": unique, **FIELDS[name]}
            fields |= {"num_beams": beams, "temperature": 0} if beams else {"top_k": 50}
            requests = [self._request(i, *prompt, fields) for i, prompt in enumerate(SPECIFICITY_PROMPTS, 100 * seed)]
            with atomic_write(path) as draft:
                draft.write_text("".join(json.dumps(self._record(x)) + "\n" for x in self.engine.generate(requests)))
        return [json.loads(line) for line in path.read_text().splitlines()]

    def row(self, decoding, name):
        return self.samples(name, self.options.beams if decoding == "beam" else 0)

    def _request(self, seed, prompt, topic, fields):
        controls = [x | {"context": topic} if x["type"] == "ppmi" else x for x in fields.get("controls", [])]
        return Request(prompt, seed=seed, metadata={"topic": topic}, **fields | {"controls": controls})

    def _record(self, sample):
        if sample.error:
            raise sample.error
        return sample.to_dict() | {"metadata": sample.metadata | phrases(self._nlp, sample.prompt, sample.text)}


def phrases_of(samples, rule="paper"):
    found = (Phrase(sample["metadata"][rule], sample["metadata"]["topic"]) for sample in samples)
    return [phrase for phrase in found if words(phrase.text)]


def diversity(samples, rule="paper"):
    """Dist-1, Dist-2 and ent-2 of lower-case words, for each topic and then averaged."""
    plain = [Phrase(" ".join(words(phrase.text)), phrase.label) for phrase in phrases_of(samples, rule)]
    return distinct(plain, 1), distinct(plain, 2), entropy(plain, 2)


def table(header, rows):
    print(markdown(header, rows) + "\n", flush=True)


def cell(samples, rule="paper"):
    return "{:.2f}, {:.2f}, {:.2f}".format(*diversity(samples, rule))


def beside_the_paper(experiment):
    rows = []
    for row in ROWS:
        samples, paper = experiment.row(*row), "{:.2f}, {:.2f}, {:.2f}".format(*PAPER[row]) if row in PAPER else ""
        examples = (samples[i]["metadata"]["paper"] for i in (0, 65))
        rows.append([*row, paper, cell(samples), cell(samples, "whole output"), *examples])
    measures = [f"{name}: Dist-1, Dist-2, ent-2" for name in ("The paper", "Phrases", "Whole outputs")]
    table(["Decoding", "Control", *measures, "Cryptography is used by", "Databases are used in"], rows)


def print_proxy_metrics(experiment, samples_by_row, with_perplexity):
    """Prints the proxy metrics' means, with Mann-Whitney's p against the unsteered row of the same decoding."""
    options, measured = experiment.options, {row: {} for row in samples_by_row}
    similarity, rarities = proxy_metrics.Similarity(options.embedder), {"Word rarity": proxy_metrics.rarity}
    if options.other_corpus:
        rarities["In the other corpus"] = proxy_metrics.rarity_in(options.other_corpus.read_text())
    for row, samples in samples_by_row.items():
        measured[row] |= {name: [score(x.text) for x in phrases_of(samples)] for name, score in rarities.items()}
        for name, rule in (("Similarity to the topic", "paper"), ("Of the whole output", "whole output")):
            found = phrases_of(samples, rule)
            measured[row][name] = similarity([x.text for x in found], [x.label for x in found])
    if with_perplexity:
        judge = Perplexity(options.model, device := choose_device(None), choose_dtype(options.dtype, device))
        for row, samples in samples_by_row.items():
            texts = [(x["prompt"], x["text"]) for x in samples if x["text"]]
            measured[row]["Perplexity, median"] = judge.score(texts, lambda done: None)

    def with_p(row, name):
        values, plain = measured[row][name], measured[row[0], "none"][name]
        middle = statistics.median(values) if "median" in name else statistics.fmean(values)
        return f"{middle:.2f}" + (f" ({rank_test(values, plain, paired=False)['p']:.1g})" if row[1] != "none" else "")

    names = list(next(iter(measured.values())))
    table(["Decoding", "Control", *names], [[*row, *(with_p(row, name) for name in names)] for row in measured])


def sweep(experiment):
    """What the beam rows owe to the width, the noun-phrase rule and the counts. Cells are Dist-1, Dist-2, ent-2."""
    options, names = experiment.options, ("none", "NIWF", "PPMI")
    rows = [["The paper", *("{:.2f}, {:.2f}, {:.2f}".format(*PAPER["beam", name]) for name in names)]]
    rows += [[f"{width} beams", *(cell(experiment.samples(x, width)) for x in names)] for width in options.widths]
    rows += [[f"Rule: {rule}", *(cell(experiment.row("beam", x), rule) for x in names)] for rule in RULES[1:]]
    rows += [["First tokens may repeat", *(cell(experiment.samples(x, max(options.beams, 5), False)) for x in names)]]
    table(["Variant", *names], rows)
    others = [x for x in list(FIELDS)[6:] if options.other_corpus or "other" not in x]
    table(["Counts and form", "Dist-1, Dist-2, ent-2"], [[name, cell(experiment.row("beam", name))] for name in others])


def main(arguments=None, nlp=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a text or an index in which the five topics occur")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2-large")
    parser.add_argument("--dtype")
    parser.add_argument("--embedder", default=proxy_metrics.EMBEDDER)
    parser.add_argument("--beams", type=int, default=5, help="the paper gives no width")
    parser.add_argument("--more", type=int, default=4, help="sample our defaults so many times more, with new seeds")
    parser.add_argument("--sweep", action="store_true", help="also vary the width, the rule and the counts")
    parser.add_argument("--widths", type=int, nargs="+", default=[1, 3, 5, 10])
    parser.add_argument("--other-corpus", type=Path, help="plain text, in which the topics are rarer")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    if nlp is None:
        import spacy

        nlp = spacy.load("en_core_web_sm")
    experiment = Experiment(options, nlp)
    beside_the_paper(experiment)
    print_proxy_metrics(experiment, {row: experiment.row(*row) for row in ROWS}, with_perplexity=True)
    if options.more:
        seeds, names = range(1, options.more + 1), ("none", "temperature 1.7", "our NIWF", "our PPMI")
        more = {
            ("top-50", name): [x for seed in seeds for x in experiment.samples(name, 0, seed=seed)] for name in names
        }
        print_proxy_metrics(experiment, more, with_perplexity=False)
    if options.sweep:
        sweep(experiment)


if __name__ == "__main__":
    main()
