"""Incremental detokenisation and stop strings."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tiltlm_engine.text.detokenizer import Detokenizer, detokenize
from tiltlm_engine.text.vocabulary import Vocabulary

VOCABULARIES = [Vocabulary(tiny.tokenizer()), Vocabulary(tiny.sentencepiece_like())]
TEXTS = st.text("ab \né字🙂", max_size=12)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@given(prompt=TEXTS, text=TEXTS, stops=st.lists(st.text("ab 字", min_size=1, max_size=3), max_size=1))
def test_chunks_are_whole_characters_up_to_the_stop(vocabulary, prompt, text, stops):
    prompt_ids, ids = (vocabulary.tokenizer.encode(f"b{prompt}字{rest}") for rest in ("", text))
    assert ids[: len(prompt_ids)] == prompt_ids
    detokenizer, chunks = Detokenizer(vocabulary, prompt_ids, stops), []
    for token in ids[len(prompt_ids) :]:
        if not detokenizer.stopped:
            chunks.append(detokenizer.push(token))
    chunks.append(detokenizer.flush())
    assert "".join(chunks) == (text.split(stops[0])[0] if stops else text)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@given(data=st.data())
def test_any_tokens_give_the_same_text_at_once_as_streamed(vocabulary, data):
    tokens = st.lists(st.integers(0, vocabulary.size - 1), max_size=12)
    prompt_ids, ids = vocabulary.tokenizer.encode(data.draw(TEXTS)), data.draw(tokens)
    detokenizer = Detokenizer(vocabulary, prompt_ids, ())
    assert detokenize(vocabulary, prompt_ids, ids) == "".join(map(detokenizer.push, ids)) + detokenizer.flush()


def test_a_tokenizer_with_a_prefix_space_is_not_given_another():
    vocabulary = VOCABULARIES[1]
    assert vocabulary.encode(["a"]) == [[4]] and vocabulary.texts[:5] == ["", " ", "a", "b", " a"]


def stream_forced_text(text, **fields):
    ids = tuple(token for character in text for token in tiny.tokenizer().encode(character))
    return list(tiny.engine().stream("The", controls=[tiny.ForceTokens(ids)], max_tokens=len(ids), **fields))


@pytest.mark.parametrize(
    ("text", "stop", "expected", "reason"),
    [
        (string.ascii_uppercase, "DEFG", "ABC", "stop"),
        ("Why?\nSo", "\n", "Why?", "stop"),
        ("ABCDE", "DEFG", "ABCDE", "length"),
        ("ABCDEFG", ["EF", "CDEF"], "AB", "stop"),
        ("a🙂字", (), "a🙂字", "length"),
    ],
)
def test_a_stream_through_the_engine_ends_before_the_stop_string(text, stop, expected, reason):
    chunks = stream_forced_text(text, stop=stop)
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].completion.text == expected
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
