"""The specificity experiment in benchmarks/: its noun phrases, its diversity, and a run at toy size."""

import math

import pytest
import spacy
from spacy.tokens import Doc

import specificity_experiment
from noun_phrases import phrases
from prompts import TOPICS

VOCAB = spacy.blank("en").vocab


def test_the_noun_phrase_is_the_longer_of_the_first_chunk_and_a_later_subtree():
    parse = [  # word, part of speech, head, relation
        ("Keys", "NOUN", 1, "nsubj"),
        ("guard", "VERB", 1, "ROOT"),
        ("banks", "NOUN", 1, "dobj"),
        ("and", "CCONJ", 2, "cc"),
        ("the", "DET", 5, "det"),
        ("makers", "NOUN", 2, "conj"),
        ("of", "ADP", 5, "prep"),
        ("phones", "NOUN", 6, "pobj"),
    ]
    words, pos, heads, deps = map(list, zip(*parse, strict=True))
    found = phrases(lambda text: Doc(VOCAB, words, pos=pos, heads=heads, deps=deps), "Keys guard", " ".join(words[2:]))
    assert (found["first chunk"], found["subtree"], found["paper"]) == ("banks", *["the makers of phones"] * 2)


def test_diversity_is_taken_for_each_topic():
    texts = [("a", "The red key"), ("a", "the red lock"), ("b", "one two")]
    found = specificity_experiment.diversity([{"metadata": {"topic": topic, "paper": text}} for topic, text in texts])
    assert found == pytest.approx(((4 / 6 + 1) / 2, (3 / 4 + 1) / 2, 1.5 * math.log(2) / 2))


@pytest.mark.slow
def test_it_runs_and_is_reused(model_folder, classifier_folder, tmp_path, capsys):
    def all_nouns(text):
        count = len(words := text.split())
        return Doc(VOCAB, words, pos=["NOUN"] * count, heads=list(range(count)), deps=["ROOT"] * count)

    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"A key guards {topic}.\n" for topic in TOPICS.values()) + "The lake is calm.\n")
    paths = [corpus, tmp_path / "out", "--model", model_folder, "--embedder", classifier_folder]
    arguments = [*map(str, paths), "--dtype", "float32", "--beams", "2", "--more", "1", "--sweep", "--widths", "1"]
    specificity_experiment.main(arguments, all_nouns)
    printed = capsys.readouterr().out
    assert printed.count("| top-50 | our PPMI |") == 3 and "| First tokens may repeat |" in printed
    corpus.unlink()
    specificity_experiment.main(arguments, all_nouns)
    assert capsys.readouterr().out == printed
