"""Whether `tiltlm summarize` takes up a topic that the plain summary leaves out.

    python benchmarks/experiments/summary_experiment.py ARTICLES FOLDER

ARTICLES holds the six texts that prompts.py names. FOLDER keeps the summaries, and is reused.
"""

import argparse
import functools
import itertools
import json
import statistics
from pathlib import Path

import sentencex
import torch
import transformers

from prompts import LATER_SUMMARY_TOPICS, SUMMARY_TOPICS, SUMMARY_TUNING_TOPICS
from proxy_metrics import Similarity
from tiltlm import NIWF, Grounded, corpus_from_texts
from tiltlm.cli.summarize import read_article
from tiltlm.evaluation.diversity import is_looping
from tiltlm.summaries import Summariser
from topic_pages import PAGES

TOPICS = {"first": SUMMARY_TOPICS, "later": LATER_SUMMARY_TOPICS, "tuning": SUMMARY_TUNING_TOPICS}
NIWF_WAYS = {"NIWF, log": {}, "NIWF, log, strength 1": {"strength": 1}, "NIWF, additive": {"form": "additive"}}
load_summariser = functools.cache(lambda name: Summariser(name, None, None))


def cached_summary(options, way, article, topic):
    path = options.folder / f"{way}; {article}; {'' if way == 'plain' else topic}.json"
    if not path.exists():
        summariser, strength = load_summariser(options.model), None
        prompt = summariser.build_prompt(read_article(options.articles / f"{article}.txt"), truncate=False)
        if way == "about":
            done, strength = summariser.summarise_about(prompt, [topic], [Grounded()], {})
        elif way == "plain":
            done = summariser.summarise(prompt, [], {})[0]
        else:
            page = corpus_from_texts([PAGES[topic]], summariser.engine.tokenizer)
            done = summariser.summarise(prompt, [NIWF(page, **NIWF_WAYS[way])], {})[0]
        path.write_text(json.dumps(done.to_dict() | {"strength": strength}))
    return json.loads(path.read_text())


class Support:
    def __init__(self, name):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    @torch.inference_mode()
    def __call__(self, summary, topic):
        """Whether a sentence names the topic, and an inference model finds it entailed by one of the article's that do.

        Given the whole article, the model fails even sentences that are copied from it.
        """
        premises, claims = (
            [x.strip() for x in sentencex.segment("en", summary[part]) if topic.lower() in x.lower()]
            for part in ("prompt", "text")
        )
        pairs = (self._tokenizer(*pair, return_tensors="pt") for pair in itertools.product(premises, claims))
        verdicts = (self._model.config.id2label[int(self._model(**pair).logits.argmax())] for pair in pairs)
        return any(verdict.lower() == "entailment" for verdict in verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("articles", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    parser.add_argument("--judge", default="facebook/bart-large-mnli")
    parser.add_argument("--topics", choices=TOPICS, default="first", help="only the first have pages for NIWF")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    topics = TOPICS[options.topics]
    cases = [(article, topic) for article, names in topics.items() for topic in names]
    support, similarity, rows = Support(options.judge), Similarity(), []
    for way in ["plain", "about", *(NIWF_WAYS if options.topics == "first" else [])]:
        found = []
        for article, topic in cases:
            summary = cached_summary(options, way, article, topic)
            flags = topic.lower() in summary["text"].lower(), support(summary, topic), is_looping(summary["token_ids"])
            found.append((*flags, *similarity([summary["text"]], [topic])))
            print(f"{way}; {topic}; {summary['strength']}; {found[-1][:3]}: {summary['text'].strip()}", flush=True)
        *counts, similar = zip(*found, strict=True)
        rows.append(f"| {way} | {' | '.join(str(sum(x)) for x in counts)} | {statistics.fmean(similar):.2f} |")
    print("| Summary | Name the topic | In a supported sentence | Loop | Similarity to the topic |")
    print("|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
