"""Training through transformers, against the fast path and against what `Steer` does to a request."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
from tiltlm import Head, LogitBias, Lookahead, Steer, TiltError, Vector, train_head, train_vector
from tiltlm.engine import core_of
from tiltlm.training.frozen_model import TokenisedText, frozen_model
from tiltlm.training.heads import mean_hidden_states

WATER, CODES = ("lake", "water", "calm"), ("cipher", "key", "database")
TEXTS = [TokenisedText(tuple(tiny.random_prompt(x)), y) for x, y in [(9, 2), (3, 1), (20, 17)]]
FAST_FAMILIES = [("gpt2", {}), *tiny.NON_LLAMA_FAMILIES, *tiny.RECENT_FAMILIES.values()]
GEMMA_3N = {"vocab_size_per_layer_input": 420, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
GEMMA_3N |= {"head_dim": 8, "laurel_rank": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3N |= {"activation_sparsity_pattern": [0.0, 0.0]}
MODELS = {
    "opt": lambda: tiny.model("opt", ffn_dim=48, word_embed_proj_dim=16),
    "mamba": lambda: tiny.model("mamba"),
    "bart": lambda: tiny.seq2seq("bart"),  # whose decoder the runner packs
    "t5": lambda: tiny.seq2seq("t5"),
    "rwkv": lambda: tiny.model("rwkv", rescale_every=1, attention_hidden_size=32),
    "gemma3n": lambda: tiny.model("gemma3n_text", **GEMMA_3N),
    "mixtral": lambda: tiny.model("mixtral"),
    "mistral3": lambda: tiny.multimodal("mistral3"),
    "qwen3_5": lambda: tiny.multimodal("qwen3_5"),
}


def model_names(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


def sentences(words):
    rng = random.Random(0)
    return ["The " + " ".join(rng.choices([*words, "the", "and"], k=rng.randint(3, 8))) for _ in range(20)]


def general_engine(model, **options):
    """Returns an engine for a copy of the model, whose hook keeps it off the fast path."""
    model = copy.deepcopy(model)
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    engine = tiny.engine_for(model, **options)
    assert not engine.fast_path
    return engine


@pytest.mark.parametrize(("family", "settings"), tiny.slow_except([0, 1], FAST_FAMILIES))
@torch.no_grad()
def test_both_paths_give_the_same_gradient_logits_and_features(family, settings):
    model, results = tiny.model(family, **settings), []
    engines = tiny.engine_for(model), general_engine(model)
    identities = [core_of(engine).assets.identity for engine in engines]
    assert engines[0].fast_path and identities[0].matches(identities[1])
    table = torch.randn(2, identities[0].layers, 32)
    for frozen in map(frozen_model, engines):
        features = mean_hidden_states(frozen, [text.ids for text in TEXTS], lambda tokens: None)
        logprobs = frozen.logits(TEXTS, [1, 0, 1], table).log_softmax(1)
        results.append((*frozen.gradient(TEXTS, [1, 0, 1], table), logprobs, features))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_both_paths_train_the_same_vector_and_head(tmp_path):
    fast, general = tiny.engine("llama"), general_engine(tiny.model("llama"))
    sets = sentences(WATER), sentences(CODES)
    expected, vector = (train_vector(engine, *sets, steps=5) for engine in (fast, general))
    assert (vector.directions[1] - expected.directions[1]).norm() < 0.01 * expected.directions[1].norm()
    expected, head = (
        train_head(engine, sets[0] + sets[1], "w" * 20 + "c" * 20, held_out=0) for engine in (fast, general)
    )
    assert (head.weight - expected.weight).norm() < 0.01 * expected.weight.norm()
    head.save(tmp_path / "head")
    controls = [Steer(vector), Lookahead(head=tmp_path / "head", label="w")]
    assert fast.generate("The", controls=controls, max_tokens=2)[0].label == "w"
    with pytest.raises(TiltError, match="other weights"):
        tiny.engine("gpt2").register("foreign", head)


@pytest.mark.parametrize("name", model_names("opt", "mamba", "bart"))
@torch.no_grad()
def test_a_padded_batch_is_steered_as_requests_are_and_has_the_slope_of_its_loss(name):
    engine, texts, logprobs = general_engine(MODELS[name]()), [], []
    table, frozen = torch.randn(2, 2, 32), frozen_model(engine)
    for row, (prompt_len, max_tokens) in enumerate([(3, 4), (11, 7)]):
        prompt, steer = tiny.random_prompt(prompt_len), Steer(Vector(dict(enumerate(table[row]))))
        [sample] = engine.generate(prompt, controls=[steer], max_tokens=max_tokens, ignore_eos=True, logprobs=0, seed=0)
        start = core_of(engine).generation.decoder_start
        ids, encoder_ids = (prompt, ()) if start is None else ([start], tuple(prompt))
        texts.append(TokenisedText((*ids, *sample.token_ids), len(ids), encoder_ids))
        logprobs += sample.token_logprobs
    targets = [token for text in texts for token in text.ids[text.prompt_len :]]

    def target_logprobs(table):
        return frozen.logits(texts, [0, 1], table).log_softmax(1)[range(len(targets)), targets]

    assert target_logprobs(table).tolist() == pytest.approx(logprobs, abs=1e-3)
    grad, _ = frozen.gradient(texts, [0, 1], table)
    step = 3e-3 * grad / grad.norm()
    rise = (target_logprobs(table - step) - target_logprobs(table + step)).mean()
    assert float(rise) == pytest.approx(2 * float((grad * step).sum()), rel=0.03)


@pytest.mark.parametrize("name", model_names("opt", "mamba"))
def test_a_trained_vector_steers_and_a_head_classifies(name, tmp_path):
    engine, sets = general_engine(MODELS[name]()), (sentences(WATER), sentences(CODES))
    vector, odds = train_vector(engine, *sets, steps=8), []
    water, codes = ([tiny.tokenizer().encode(f" {word}")[0] for word in words] for words in (WATER, CODES))
    only = LogitBias(dict.fromkeys(water + codes, 50))
    for strength in (-1, 0, 1):
        prompts, controls = ["The", "The road and", "A"], [Steer(vector, strength), only]
        samples = engine.generate(prompts, controls=controls, max_tokens=1, logprobs=6)
        logprobs = [dict(sample.logprobs[0]) for sample in samples]
        odds.append(sum(x[a] - x[b] for x in logprobs for a, b in zip(water, codes, strict=True)))
    assert odds[0] < odds[1] < odds[2]
    train_head(engine, sets[0] + sets[1], "w" * 20 + "c" * 20).save(tmp_path / "head")
    assert Head.load(tmp_path / "head").training["accuracy"] > 0.7


@pytest.mark.parametrize("inference", [False, True], ids=["trainable weights", "inference tensors"])
@pytest.mark.parametrize("name", ["opt", pytest.param("rwkv", marks=pytest.mark.slow)])
def test_the_callers_model_is_left_as_it_was(name, inference):
    with torch.inference_mode(inference):
        model = MODELS[name]().train()
        before, engine = copy.deepcopy(model.state_dict()), tiny.engine_for(model)
        assert train_vector(engine, sentences(WATER), sentences(CODES), steps=2).directions[1].any()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(x.grad is None and x.requires_grad for x in model.parameters())
    assert all(x.training and not x._forward_hooks and not x._forward_pre_hooks for x in model.modules())


def test_a_steered_request_and_training_do_not_meet():
    engine, sets = tiny.engine("opt"), (sentences(WATER), sentences(CODES))
    fields = {"controls": [Steer(tiny.vector())], "max_tokens": 6, "ignore_eos": True, "seed": 0}
    [expected], alone = engine.generate("The lake", **fields), train_vector(engine, *sets, steps=3)
    stream = engine.stream("The lake", **fields)
    token_ids = next(stream).token_ids  # the request's hooks are now in place

    with ThreadPoolExecutor(1) as pool:

        def advance_the_request(stage, done, total):
            if stage == "fitting":
                token_ids.extend(pool.submit(next, stream).result().token_ids)

        meanwhile = train_vector(engine, *sets, steps=3, progress=advance_the_request)
    assert token_ids + [token for chunk in stream for token in chunk.token_ids] == expected.token_ids
    torch.testing.assert_close(meanwhile.directions, alone.directions)


def test_a_layer_with_no_backward_pass_is_refused_with_the_cause():
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

    model = tiny.model("opt")
    model.lm_head.register_forward_hook(lambda _, __, logits: Rounded.apply(logits))
    with pytest.raises(TiltError, match="backward pass failed: You must implement"):
        train_vector(tiny.engine_for(model), ["a b"], ["c d"])


@pytest.mark.slow
def test_the_commands_train_on_the_general_path(run, tmp_path):
    tiny.save_model(tmp_path / "mamba", tiny.model("mamba"))
    for name, words in (("water", WATER), ("codes", CODES)):
        (tmp_path / name).write_text("\n".join(sentences(words)))
    data = "toward=water", "away=codes", "--model", "mamba"
    assert "strength -1" in run("vector", "train", *data, "--steps", 2, "-o", "vector")
    assert "accuracy" in run("head", "train", *data, "-o", "head")
