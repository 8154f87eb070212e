"""The table reader behind every input file: CSV, TSV, JSON, JSON Lines and Parquet."""

import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tiltlm import Corpus, Head, Lexicon, TiltError, build_corpus, score_ratings, train_head
from tiltlm.batch.reader import Source
from tiltlm.evaluation.samples import read_samples
from tiltlm.training.data import read_labelled, read_texts
from tiltlm.word_lists import read_phrases, read_words
from tiltlm_engine.assets.corpus import loader as corpus
from tiltlm_engine.base import parsers
from tiltlm_engine.base.tables import open_table

COLUMNS = {
    "id": [1, 2, 3],
    "text": ["Warm, kind staff", 'A "cold"\ncafé', "Fine; really"],
    "prompt": ["Go away", "No, never", "Hush"],
    "label": [1, 0, 1],
    "word": ["calm", "storm", "lake"],
    "valence": [0.75, 0.25, 1.0],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def delimited_bytes(separator, ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([COLUMNS, *map(dict.values, RECORDS)])
    return text.getvalue().replace("\n", ending).encode()


def parquet_bytes():
    pyarrow.parquet.write_table(pyarrow.table(COLUMNS), content := io.BytesIO())
    return content.getvalue()


FILES = {
    "a.csv": delimited_bytes(","),
    "titled.CSV": b"\xef\xbb\xbfReviews;;\r\n;;\r\n" + delimited_bytes(";", "\r\n").replace(b"0.", b"0,") + b";;;\r\n",
    "a.tsv.xz": lzma.compress(delimited_bytes("\t")),
    "a.jsonl.gz": gzip.compress("\n\n".join(map(json.dumps, RECORDS)).encode()),
    "a.json": json.dumps(RECORDS, indent=2).encode(),
    "a.parquet": parquet_bytes(),
}
READERS = {
    "batch": (lambda path: [row.fields["prompt"] for row in Source(path).rows()], COLUMNS["prompt"]),
    "texts": (read_texts, COLUMNS["text"]),
    "labelled": (read_labelled, list(zip(COLUMNS["text"], "101", strict=True))),
    "pairs": (
        lambda path: read_labelled(path, pair=("prompt", "word")),
        [(record[name], name) for record in RECORDS for name in ("prompt", "word")],
    ),
    "corpus": (lambda path: list(corpus.read_texts(path, "text", lambda count: None)), COLUMNS["text"]),
    "lexicon": (lambda path: Lexicon.load(path).valences, {"calm": 0.75, "storm": 0.25, "lake": 1}),
    "bag": (read_words, COLUMNS["word"]),
    "phrases": (lambda path: read_phrases(path.with_name(path.name + "#prompt")), COLUMNS["prompt"]),
    "samples": (lambda path: [x.text for x in read_samples(path, "").samples], COLUMNS["text"]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_takes_every_format(write_file, reader, name):
    read, expected = READERS[reader]
    assert read(write_file(FILES[name], name)) == expected


@pytest.mark.parametrize("reader", ["batch", "texts", "labelled", "pairs", "samples"])
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_readers_take_standard_input(monkeypatch, tmp_path, reader, name):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, FILES[name])
    os.close(write_fd)
    monkeypatch.setattr(os, "dup", lambda descriptor: read_fd)
    assert READERS[reader][0](type(tmp_path)("-")) == READERS[reader][1]


def test_a_rating_sheet_can_be_a_json_array(write_file):
    key = {"format": "tiltlm-rating-key", "format_version": 1, "sets": ["a"], "pairs": False, "columns": ["fluency"]}
    key = write_file(json.dumps(key | {"items": {item: [[0, item, "0"]] for item in ("x1", "x2", "x3")}}), "key")
    ratings = '[{"item": "x1", "Fluency": 2}, {"item": "x2", "fluency": 5.0}, {"item": "x3", "fluency": NaN}]'
    sheet = write_file(ratings, "a")
    assert score_ratings(sheet, key=key)["scales"]["fluency"]["sets"][0]["mean"]["value"] == 3.5


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.gz", "a.parquet", "a.safetensors"])
def test_a_git_lfs_pointer_says_to_fetch_the_file(write_file, name):
    others = Head.load, Corpus.load, lambda x: build_corpus(x, tiny.tokenizer()), lambda x: score_ratings(key=x)
    for read in (*(read for read, _ in READERS.values()), *others):
        with pytest.raises(TiltError, match=f"{name}: this is a Git LFS pointer.*git lfs pull"):
            read(write_file(tiny.LFS_POINTER, name))


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.sampled_from('a ,[]{}"\\é\ud800'), max_size=5),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from("ab]"), VALUES), max_size=5), st.sampled_from([None, 1]))
def test_a_streamed_json_array_matches_json_loads(records, indent):
    class ShortReads(io.StringIO):
        def read(self, size):
            return super().read(3)

    text = json.dumps(records, indent=indent)
    assert repr(list(parsers.array_items(ShortReads(text)))) == repr(json.loads(text))


def test_a_json_array_is_never_held_whole_in_memory(write_file):
    path = write_file(json.dumps([{"text": "x" * 1000}] * 10_000), "a.json")
    tracemalloc.start()
    with open_table(path) as table:
        count = sum(1 for _ in table.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 1e6


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", 'Review, please\n"Well," she said\ntext', ["Review, please", '"Well," she said', "text"]),
        ("a.txt", "id\ttext\n1\tOne, two", ["One, two"]),
        ("a.csv", '"One, two"\nThree\nFour', ["One, two", "Three", "Four"]),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n2\tTwo', ["def f():\n\treturn 1", "Two"]),
        ("a.json", '["One, two", "Three"]', ["One, two", "Three"]),
        ("a.jsonl", '{"body": "One"}\n{"body": null}', ["One"]),
    ],
)
def test_the_text_column_is_inferred_when_none_is_named(write_file, name, content, texts):
    assert read_texts(write_file(content, name)) == texts


@pytest.mark.parametrize("column", [None, "text"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,body\n1,One"), ("a.json", '[{"id": 1, "body": "One"}]')])
def test_a_table_is_never_taken_for_lines_of_text(write_file, name, content, column):
    with pytest.raises(TiltError, match="needs one column named 'text'.*body.*--text-column"):
        read_texts(write_file(content, name), column)


PHRASES = ["well, actually", "a word, phrase", "apolog*"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ban.txt", "\ufeffwell,\xa0actually \r\n\r\na word, phrase\r\napolog*"),
        ("ban.txt", "Phrase\nwell, actually\na word, phrase\napolog*"),
        ("ban.csv", 'Our style guide\n\nweight;Phrase\n1;well, actually\n2;"a word, phrase"\n;\n3;apolog*'),
        ("ban.csv", '"well, actually"\n"a word, phrase"\napolog*'),
        ("ban.csv", '"well, actually",0.5\n"a word, phrase",1\napolog*,2'),
        ("ban.json", json.dumps(PHRASES)),
        ("ban.json", json.dumps([[phrase, 0.5] for phrase in PHRASES], indent=1)),
    ],
)
def test_phrases_keep_their_commas(write_file, name, content):
    assert read_phrases(write_file(content, name)) == PHRASES


@pytest.mark.parametrize("phrases", [["a word, phrase", "no"], ["in other words", "term", "no"]])
def test_no_phrase_of_a_plain_list_is_taken_for_a_header(write_file, phrases):
    assert read_phrases(write_file("\n".join(phrases), "ban.txt")) == phrases


@pytest.mark.parametrize("spelling", ["1.", "1.0", '"1,0"', "+1", "01", "1e+00", " 1 "])
def test_a_whole_number_is_one_label_however_it_is_spelled(write_file, spelling):
    assert read_labelled(write_file(f"text,label\na,1\nb,0\nc,{spelling}\n")) == [("a", "1"), ("b", "0"), ("c", "1")]


@pytest.mark.parametrize("missing", ["NaN", "#N/A", "NA", "n/a", "<NA>", "NULL", "None", "#VALUE!", "\\N", "-", "?"])
def test_a_missing_label_is_refused_with_its_line(write_file, missing):
    with pytest.raises(TiltError, match="line 3 has no label"):
        read_labelled(write_file(f"text,label\na,1\nb,{missing}\nc,0\n"))


def test_a_label_that_only_looks_missing_can_be_kept(write_file):
    path = write_file("text,label\na,none\nb,NA\nc,EU\n")
    assert [label for _, label in read_labelled(path, known_labels=["na"])] == ["none", "NA", "EU"]


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_train_head_refuses_a_missing_label(missing):
    with pytest.raises(TiltError, match="index 2 has no label"):
        train_head(tiny.engine(), ["a", "b", "c", "d"], [0.0, 1.0, missing, 1.0])


@pytest.mark.parametrize(
    ("content", "message"),
    [("text,stars\na,1\nb,0\nc,1\n", "no header names"), ("a,1\nb,0\nc,1\nd,1\nTotal,3\n", "line 5 is a total")],
)
def test_a_header_or_a_total_is_not_read_as_an_example(write_file, content, message):
    with pytest.raises(TiltError, match=message):
        read_labelled(write_file(content))


def test_label_values_in_a_row_are_not_taken_for_a_header_of_pairs(write_file):
    path = write_file("text,label,guess\na,good,bad\nb,bad,bad\n")
    assert read_labelled(path, pair=("good", "bad")) == [("a", "good"), ("b", "bad")]


def test_a_pair_that_lacks_a_side_is_left_out_whole(write_file, caplog):
    assert read_labelled(write_file("no\tyes\na\t\nb\tc\n", "a.tsv"), pair=("yes", "no")) == [("c", "yes"), ("b", "no")]
    assert "left out 1 of 2 pairs, which lack a side, the first on line 2" in caplog.text


@pytest.mark.parametrize(
    ("values", "last_row"),
    [
        ([2, 3, 7, 8], "Total,20"),
        ([2, 3, 7, 8], "Grand total:,9"),
        ([-3, -2, 1, -1], "SUM,-5"),
        ([2, 3, 4, 5, 6, 7, 8], "Yhteensä,35"),
        ([2, 3, 4, 5, 6, 7, 8], "slip,75"),
        ([2, 3, 4, 5, 6, 7, 8], "missing,-99"),
    ],
)
def test_a_total_or_an_outlier_does_not_stretch_a_lexicons_scale(write_file, values, last_row):
    table = "word,valence\n" + "".join(f"w{i},{value}\n" for i, value in enumerate(values)) + last_row
    with pytest.raises(TiltError, match=f"line {len(values) + 2}: '{last_row.split(',')[0]}' has .* outside the scale"):
        Lexicon.load(write_file(table))


def test_total_may_be_a_word_of_a_lexicon(write_file):
    assert Lexicon.load(write_file("grief,2\njoy,8\ntotal,5\n")).valences == {"grief": 0, "joy": 1, "total": 0.5}


@pytest.mark.parametrize("cell", ["NaN", "#DIV/0!", "about 7"])
def test_a_missing_number_in_the_first_row_is_not_taken_for_a_header(write_file, cell):
    with pytest.raises(TiltError, match="line 1 is not a word and a number"):
        Lexicon.load(write_file(f"calm,{cell}\ngrief,2\njoy,8\n"))


def test_an_empty_cell_is_a_sample_only_if_a_batch_made_it(write_file):
    assert [x.text for x in read_samples(write_file("text,finish_reason\n,stop\n"), "").samples] == [""]
    with pytest.raises(TiltError, match='line 3 has no "text"'):
        read_samples(write_file("id,text\n1,One\nTotal,\n"), "")
