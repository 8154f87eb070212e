"""Edge cases of prompts, stop strings, controls that have no effect, and unusual tokenizers."""

import copy
import importlib.resources
import re
import shutil

import pytest
import torch
from tokenizers import processors

import tiny
from tiltlm import NIWF, PPMI, Engine, Guidance, LogitBias, Scope, Steer, Valence, Vector, corpus_from_texts
from tiltlm.adapters.bias import LogitsBiaser
from tiltlm.transformers import SteeringProcessor
from tiltlm_engine.controls.base import warn_once
from tiltlm_engine.text.detokenizer import Detokenizer, detokenize
from tiltlm_engine.text.vocabulary import Vocabulary

HELLO = [{"role": "user", "content": "Hello"}]
CORPUS = corpus_from_texts([tiny.TEXT], tiny.tokenizer())


@pytest.mark.parametrize(("stop", "text"), [("<end>", " the"), ("<end> key", " the"), ("<end> lake", " the key the")])
def test_a_stop_string_may_name_a_special_token(engine, stop, text):
    tokens = tiny.tokenizer().encode(" the<end> key the")
    forced = tiny.ForceTokens(tuple(tokens))
    fields = {"stop": stop, "ignore_eos": True, "max_tokens": len(tokens), "controls": [forced]}
    assert engine.generate("A", **fields)[0].text == "".join(x.text for x in engine.stream("A", **fields)) == text


@pytest.mark.parametrize("before", ["a\n", "é\n\n", "a", "\n" * 12])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_inside_a_character_is_detokenised(before, cut):
    vocabulary = Vocabulary(tokenizer := tiny.sentencepiece_like())
    ids, num_whole = tokenizer.encode(before + "😀b"), len(tokenizer.encode(before))
    prompt, rest = ids[: num_whole + cut], ids[num_whole + cut :]
    detokenizer = Detokenizer(vocabulary, prompt, ())
    assert detokenize(vocabulary, prompt, rest) == "".join(map(detokenizer.push, rest)) + detokenizer.flush() == "😀b"


@pytest.mark.parametrize("add_bos", [None, False, True])
def test_a_prompt_that_starts_with_bos_gets_no_second(engine, add_bos):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    prepend_bos = processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = prepend_bos
    fields = {"add_bos": add_bos, "max_tokens": 0, "prompt_logprobs": 0}
    for tested in (Engine.from_model(tiny.model(), tokenizer), engine):
        completions = tested.generate(["<end>A", "<end><end>A"], **fields)
        assert [x.prompt_token_ids.count(0) for x in completions] == [1, 2]


@pytest.mark.parametrize(
    "control",
    [
        NIWF(CORPUS, strength=3),
        PPMI(CORPUS, "cipher", min_count=1, strength=9),
        Valence("positive", lexicon=tiny.lexicon()[0]),
    ],
)
def test_a_bias_skips_the_first_token_of_a_chat_reply(engine, control):
    fields = {"messages": HELLO, "max_tokens": 6, "logprobs": 5, "temperature": 0}
    other_controls = [LogitBias({7: 9.0})]
    [plain] = engine.generate(controls=other_controls, **fields)
    [steered] = engine.generate(controls=[control, *other_controls], **fields)
    same = [dict(x) == pytest.approx(dict(y), abs=1e-4) for x, y in zip(steered.logprobs, plain.logprobs, strict=False)]
    assert same[:2] == [True, False]
    ids = torch.tensor([tiny.tokenizer().encode(steered.prompt)])
    steer = [SteeringProcessor(tiny.tokenizer(), [control, *other_controls])]
    hf_ids = tiny.model().generate(ids, max_new_tokens=6, logits_processor=steer, attention_mask=torch.ones_like(ids))
    assert hf_ids[0, ids.shape[1] :].tolist() == steered.token_ids


@pytest.mark.parametrize(
    ("control", "warning"),
    [
        (PPMI(CORPUS, "lake"), "PPMI has no effect: the context occurs in 2 sentences.*lower min_count"),
        (PPMI(CORPUS, "database", min_count=1), "evidence is thin"),
        (NIWF(CORPUS, k=1e9), "NIWF has no effect"),
        (LogitBias({}), "LogitBias has no effect"),
        (Steer(Vector({1: torch.zeros(32)})), "Steer has no effect"),
        (Guidance("A"), "Guidance has no effect"),
    ],
)
def test_a_control_with_no_effect_warns(engine, control, warning):
    [[message]] = (completion.warnings for completion in engine.generate("A", controls=[control], max_tokens=1))
    assert re.search(warning, message)


def test_guidance_warns_only_when_against_equals_the_prompt(engine, caplog):
    warn_once.cache_clear()  # it logs each message once
    ids = tiny.tokenizer().encode("The lake")
    assert not engine.generate(ids, controls=[Guidance("")], max_tokens=1)[0].warnings and not caplog.records
    assert engine.generate(ids, controls=[Guidance("The lake")], max_tokens=1)[0].warnings


def test_ppmi_gives_punctuation_and_markup_no_bias():
    vocabulary = Vocabulary(tiny.tokenizer())
    texts = ["The lake, ** calm with a road."] * 5 + ["The key guards a secret."] * 30
    corpus = corpus_from_texts(texts, tiny.tokenizer())
    bias = LogitsBiaser(tiny.tokenizer(), False)
    row = PPMI(corpus, "lake").bias_row(Scope(vocabulary, bias.assets))
    favoured = [vocabulary.texts[token] for token in row.nonzero()[:, 0]]
    assert " road" in favoured and all(any(map(str.isalpha, text)) for text in favoured)


def test_a_mistral_checkpoint_with_a_tekken_tokenizer_chats(tmp_path):
    tiny.model("mistral", vocab_size=131_072, bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path)
    shutil.copy(importlib.resources.files("mistral_common") / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    engine, fields = Engine(tmp_path), {"max_tokens": 3, "prompt_logprobs": 0}
    assert type(engine.tokenizer).__name__ == "MistralCommonBackend"
    [reply] = engine.generate(messages=HELLO, **fields)
    assert reply.prompt_token_ids == engine.tokenizer.apply_chat_template(HELLO).input_ids and reply.text
    [continued] = engine.generate(messages=[*HELLO, {"role": "assistant", "content": "Hi"}], **fields)
    assert continued.prompt == reply.prompt + "Hi" == "<s>[INST]Hello[/INST]Hi"


class MinimalTokenizer:
    """Has only the methods and attributes of vLLM's tokenizer protocol."""

    all_special_ids, bos_token_id, eos_token_id = (0,), 0, 0

    def get_vocab(self):
        return tiny.tokenizer().get_vocab()

    def encode(self, text, truncation=None, max_length=None, add_special_tokens=True):
        return tiny.tokenizer().encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids, skip_special_tokens=False):
        return tiny.tokenizer().decode(ids, skip_special_tokens=skip_special_tokens)


@pytest.mark.parametrize("control", [NIWF(), NIWF(CORPUS), PPMI("prompt", "lake"), Valence("positive")])
@pytest.mark.slow
def test_the_adapters_need_only_vllms_tokenizer_protocol(control):
    adapters = [LogitsBiaser(tokenizer, False) for tokenizer in (MinimalTokenizer(), tiny.tokenizer())]
    prompt = tiny.tokenizer().encode(tiny.TEXT[-90:])
    minimal, full = (adapter.add_(torch.zeros(1, 420), {0: adapter.start([control], prompt)}) for adapter in adapters)
    assert minimal.any() and torch.equal(minimal, full)
