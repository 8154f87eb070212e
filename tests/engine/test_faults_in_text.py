"""Prompts, stops, warnings and models that once gave a wrong result."""

import copy
import importlib.resources
import re
import shutil
from dataclasses import dataclass

import pytest
import torch
from tokenizers import processors

import tiny
from tiltlm import (
    NIWF,
    PPLM,
    PPMI,
    BiasControl,
    Engine,
    Guidance,
    LogitBias,
    Request,
    RequestError,
    Scope,
    Steer,
    StepControl,
    Valence,
    Vector,
    corpus_from_texts,
    register_control,
    train_head,
)
from tiltlm.hosts.bias import HostedBias
from tiltlm.transformers import SteeringProcessor
from tiltlm_engine.controls.base import warned
from tiltlm_engine.text.detokenizer import Detokenizer, detokenize
from tiltlm_engine.text.vocabulary import Vocabulary

HELLO = [{"role": "user", "content": "Hello"}]
NOTES = corpus_from_texts([tiny.TEXT], tiny.tokenizer())


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


@pytest.mark.parametrize(("stop", "text"), [("<end>", " the"), ("<end> key", " the"), ("<end> lake", " the key the")])
def test_a_stop_string_may_name_a_special_token(engine, stop, text):
    tokens = tiny.tokenizer().encode(" the<end> key the")
    fields = {"stop": stop, "ignore_eos": True, "max_tokens": len(tokens), "controls": [tiny.Script(tuple(tokens))]}
    assert engine.generate("A", **fields)[0].text == "".join(x.text for x in engine.stream("A", **fields)) == text


@pytest.mark.parametrize("before", ["a\n", "é\n\n", "a", "\n" * 12])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_inside_a_character(before, cut):
    vocabulary = Vocabulary(tokenizer := tiny.sentencepiece_like())
    ids, whole = tokenizer.encode(before + "😀b"), len(tokenizer.encode(before))
    prompt, rest = ids[: whole + cut], ids[whole + cut :]
    stream = Detokenizer(vocabulary, prompt, ())
    assert detokenize(vocabulary, prompt, rest) == "".join(map(stream.push, rest)) + stream.flush() == "😀b"


@pytest.mark.parametrize("add_bos", [None, False, True])
def test_a_prompt_that_spells_bos_gets_no_second(engine, add_bos):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<end> $A", special_tokens=[("<end>", 0)]
    )
    fields = {"add_bos": add_bos, "max_tokens": 0, "prompt_logprobs": 0}
    for own in (Engine.from_model(tiny.model(), tokenizer), engine):
        done = own.generate(["<end>A", "<end><end>A"], **fields)
        assert [x.prompt_token_ids.count(0) for x in done] == [1, 2]


@pytest.mark.parametrize(
    "control",
    [
        NIWF(NOTES, strength=3),
        PPMI(NOTES, "cipher", min_count=1, strength=9),
        Valence("positive", lexicon=tiny.lexicon()[0]),
    ],
)
def test_a_reply_opens_as_the_models_own_would(engine, control):
    fields = {"messages": HELLO, "max_tokens": 6, "logprobs": 5, "temperature": 0}
    kept = [LogitBias({7: 9.0})]
    [plain], [steered] = (engine.generate(controls=own, **fields) for own in (kept, [control, *kept]))
    same = [dict(x) == pytest.approx(dict(y), abs=1e-4) for x, y in zip(steered.logprobs, plain.logprobs, strict=False)]
    assert same[:2] == [True, False]
    ids = torch.tensor([tiny.tokenizer().encode(steered.prompt)])
    hosted = tiny.model().generate(
        ids,
        max_new_tokens=6,
        logits_processor=[SteeringProcessor(tiny.tokenizer(), [control, *kept])],
        attention_mask=torch.ones_like(ids),
    )
    assert hosted[0, ids.shape[1] :].tolist() == steered.token_ids


@pytest.mark.parametrize(
    ("control", "warning"),
    [
        (PPMI(NOTES, "lake"), "PPMI has no effect: the context occurs in 2 sentences.*lower min_count"),
        (PPMI(NOTES, "database", min_count=1), "evidence is thin"),
        (NIWF(NOTES, k=1e9), "NIWF has no effect"),
        (LogitBias({}), "LogitBias has no effect"),
        (Steer(Vector({1: torch.zeros(32)})), "Steer has no effect"),
        (Guidance("A"), "Guidance has no effect"),
    ],
)
def test_a_control_that_does_nothing_says_so(engine, control, warning):
    [[said]] = (sample.warnings for sample in engine.generate("A", controls=[control], max_tokens=1))
    assert re.search(warning, said)


def test_guidance_warns_only_of_the_same_tokens(engine, caplog):
    warned.cache_clear()  # it logs each message once
    ids = tiny.tokenizer().encode("The lake")
    assert not engine.generate(ids, controls=[Guidance("")], max_tokens=1)[0].warnings and not caplog.records
    assert engine.generate(ids, controls=[Guidance("The lake")], max_tokens=1)[0].warnings


def test_punctuation_and_markup_are_not_topical():
    vocabulary = Vocabulary(tiny.tokenizer())
    corpus = corpus_from_texts(
        ["The lake, ** calm with a road."] * 5 + ["The key guards a secret."] * 30, tiny.tokenizer()
    )
    bias = HostedBias(tiny.tokenizer(), False)
    favoured = [
        vocabulary.texts[x] for x in PPMI(corpus, "lake").bias_row(Scope(vocabulary, bias.assets)).nonzero()[:, 0]
    ]
    assert " road" in favoured and all(any(map(str.isalpha, text)) for text in favoured)


def test_a_small_set_is_cross_validated_with_an_interval(engine):
    from scipy.stats import binomtest

    texts = [f"{word} {k} {word}" for k in range(20) for word in ("lake", "cipher")]
    report = train_head(engine, texts, ["a", "b"] * 20).training
    assert (report["folds"], report["held_out"], sum(map(sum, report["confusion"]))) == (5, 40, 40)
    wilson = binomtest(round(report["accuracy"] * 40), 40).proportion_ci(method="wilson")
    assert report["accuracy"] > 0.8 and report["interval"] == pytest.approx(list(wilson))


def test_a_large_bag_is_encoded_once_and_its_warning_is_short(engine, monkeypatch):
    encode, counts = Vocabulary.encode, []
    monkeypatch.setattr(Vocabulary, "encode", lambda self, texts: counts.append(len(texts)) or encode(self, texts))
    bag = PPLM(words=["lake", *(f"word{k}" for k in range(16_000))], iterations=1)
    done = engine.generate(["A"] * 16, controls=[bag], max_tokens=1)
    assert sum(counts) == 16_001 and all(len(x.warnings[0]) < 200 and "15,992 more" in x.warnings[0] for x in done)


def test_a_long_prompt_is_tokenised_no_further_than_the_limit(monkeypatch):
    engine = Engine.from_model(tiny.model("llama", max_position_embeddings=8192), tiny.tokenizer())
    encode, sizes = Vocabulary.encode_prompt, []
    monkeypatch.setattr(
        Vocabulary, "encode_prompt", lambda self, text, **x: sizes.append(len(text)) or encode(self, text, **x)
    )
    with pytest.raises(RequestError, match="too long"):
        engine.generate("a b " * 500_000)
    assert sum(sizes) < 50_000
    assert engine.generate(" database" * 8191, max_tokens=1)[0].prompt_tokens == 8191


class Unprintable(Exception):
    def __repr__(self):
        raise KeyError


ERRORS = {"key": KeyError, "exit": SystemExit, "stop": StopIteration, "unprintable": Unprintable}
ERRORS["ours"] = lambda: RequestError(None, "said", "model_failed")


@dataclass(frozen=True, kw_only=True)
class Raising:
    where: str
    error: str

    def at(self, place, value=None):
        if place == self.where:
            raise ERRORS[self.error]()
        return value

    def __post_init__(self):
        self.at("made")


@register_control("raising_bias")
@dataclass(frozen=True, kw_only=True)
class RaisingBias(Raising, BiasControl):
    reads_prompt = property(lambda self: self.at("reads_prompt", False))

    def bias_key(self, scope):
        return self.at("bias_key", self)

    def bias_row(self, scope):
        return self.at("bias_row", torch.zeros(scope.vocabulary.size))


@register_control("raising_step")
@dataclass(frozen=True, kw_only=True, eq=False)
class RaisingStep(Raising, StepControl):
    def __eq__(self, other):
        raise ERRORS[self.error]()

    def start(self, scope):
        return self.at("start")

    def adjust(self, logits, rows):
        return self.at("adjust", logits)

    def advance(self, state, token):
        return self.at("advance")


@pytest.mark.parametrize("error", ERRORS)
def test_whatever_a_control_raises_and_wherever_only_its_request_fails(engine, error):
    places = [("bias", x) for x in ("reads_prompt", "bias_key", "bias_row")]
    places += [("step", x) for x in ("start", "adjust", "advance", "nowhere")]
    controls = [{"type": f"raising_{kind}", "where": where, "error": error} for kind, where in places]
    *failed, spared, plain = engine.generate(
        [*(Request("A", seed=0, controls=[x]) for x in controls), Request("A", seed=0)]
    )
    assert [x.error.code for x in failed] == ["control_failed"] * 6 and spared.text == plain.text != ""
    with pytest.raises(RequestError) as refusal:
        Request("A", controls=[{"type": "raising_bias", "where": "made", "error": error}])
    assert refusal.value.code == "control_failed"


@torch.no_grad()
def greedy(model, prompt, steps, **settings):
    ids = torch.tensor([prompt])
    done = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, eos_token_id=None, **settings
    )
    return done[0, len(prompt) :].tolist()


def test_gemma_4_whose_layers_differ():
    sizes = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 420}
    model = tiny.model("gemma4_text", layer_types=["sliding_attention", "full_attention"], **sizes)
    prompts = [tiny.random_prompt(length) for length in (3, 9)]
    done = Engine.from_model(model, tiny.tokenizer()).generate(prompts, max_tokens=6, temperature=0, ignore_eos=True)
    assert [x.token_ids for x in done] == [greedy(model, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("lengths", [(30, 55), (30, 44), (44, 44)])
def test_longrope_gives_each_row_its_own_frequencies(lengths):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=48)
    prompts = [tiny.random_prompt(length, seed) for seed, length in enumerate(lengths)]
    done = Engine.from_model(model, tiny.tokenizer()).generate(prompts, max_tokens=12, temperature=0, ignore_eos=True)
    assert [x.token_ids for x in done] == [greedy(model, prompt, 12) for prompt in prompts]


def test_a_mistral_folder_with_tekken_chats(tmp_path):
    tiny.model("mistral", vocab_size=131_072, bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path)
    shutil.copy(importlib.resources.files("mistral_common") / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    engine, fields = Engine(tmp_path), {"max_tokens": 3, "prompt_logprobs": 0}
    assert type(engine.tokenizer).__name__ == "MistralCommonBackend"
    [reply] = engine.generate(messages=HELLO, **fields)
    assert reply.prompt_token_ids == engine.tokenizer.apply_chat_template(HELLO).input_ids and reply.text
    [more] = engine.generate(messages=[*HELLO, {"role": "assistant", "content": "Hi"}], **fields)
    assert more.prompt == reply.prompt + "Hi" == "<s>[INST]Hello[/INST]Hi"


class OnlyTheProtocol:
    """As much of a tokenizer as vLLM promises."""

    all_special_ids, bos_token_id, eos_token_id = (0,), 0, 0

    def get_vocab(self):
        return tiny.tokenizer().get_vocab()

    def encode(self, text, truncation=None, max_length=None, add_special_tokens=True):
        return tiny.tokenizer().encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids, skip_special_tokens=False):
        return tiny.tokenizer().decode(ids, skip_special_tokens=skip_special_tokens)


@pytest.mark.parametrize("control", [NIWF(), NIWF(NOTES), PPMI("prompt", "lake"), Valence("positive")])
def test_the_adapters_need_only_vllms_tokenizer_protocol(control):
    hosts, prompt = (
        [HostedBias(own, False) for own in (OnlyTheProtocol(), tiny.tokenizer())],
        tiny.tokenizer().encode(tiny.TEXT[-90:]),
    )
    bare, full = (host.add_(torch.zeros(1, 420), {0: host.start([control], prompt)}) for host in hosts)
    assert bare.any() and torch.equal(bare, full)


def test_beams_on_a_peft_model():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted, fields = peft.get_peft_model(tiny.model("llama"), config).eval(), {"num_beams": 3, "n": 3, "max_tokens": 8}
    found = Engine.from_model(adapted, tiny.tokenizer()).generate("The", **fields)
    merged = Engine.from_model(adapted.merge_and_unload(), tiny.tokenizer()).generate("The", **fields)
    assert [x.token_ids for x in found] == [x.token_ids for x in merged]
