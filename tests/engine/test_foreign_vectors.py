"""Other people's directions: inline, in `.pt` and `.npy` files, and in sparse autoencoders."""

import base64
import gc
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tiny
from tiltlm import Probe, Request, RequestError, Steer, TiltError, Vector
from tiltlm.engine import core_of
from tiltlm_engine.assets.vectors import is_vector, tensor_files
from vector_hooks import decoder_layers, steering_hooks

ROWS, PROMPT = torch.randn(2, 32, generator=torch.Generator().manual_seed(0)), [5, 9, 7]
BOTH, SECOND = dict(enumerate(ROWS)), {1: ROWS[1]}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


def as_base64(tensor):
    return base64.b64encode(tensor.numpy().astype("<f4").tobytes()).decode()


def saved(name, value, **options):
    with open(name, "wb") as file:
        np.save(file, value) if name.lower().endswith(".npy") else torch.save(value, file, **options)
    return name


def sae(config=None, decoder=ROWS, folder="sae"):
    Path(folder).mkdir(exist_ok=True)
    config = {"metadata": {"hook_name": "blocks.1.hook_resid_post"}} if config is None else config
    Path(folder, "cfg.json").write_text("\ufeff" + json.dumps(config))
    save_file({"W_dec": decoder, "W_enc": -decoder.T.contiguous()}, Path(folder, "sae_weights.safetensors"))
    return folder


SOURCES = {
    "numbers": (lambda: {"1": ROWS[1].tolist(), "0": None}, SECOND),
    "base64": (lambda: {"1": as_base64(ROWS[1]), 0: as_base64(ROWS[0])}, BOTH),
    "nested lists": (ROWS.tolist, BOTH),
    "a tensor": (lambda: ROWS[1], {0: ROWS[1], 1: ROWS[1]}),
    "pt of rows": (lambda: saved("v.PT", torch.nn.Parameter(ROWS)), BOTH),
    "old pt": (lambda: saved("v.pth", ROWS.double(), _use_new_zipfile_serialization=False), BOTH),
    "pt by block": (lambda: saved("v.pt", {1: ROWS[1][None, None]}), SECOND),
    "pt of one row": (lambda: saved("v.pt", ROWS[1:]), {0: ROWS[1], 1: ROWS[1]}),
    "pt placed": (lambda: saved("v.pt", ROWS[1]) + "#1", SECOND),
    "npy": (lambda: saved("v.NPY", np.asfortranarray(ROWS.numpy().astype(">f8"))), BOTH),
    "npy row": (lambda: saved("v.npy", ROWS.numpy()) + "#1", SECOND),
    "our file's block": (lambda: Vector(BOTH).save("v") or "v#1", SECOND),
    "feature": (lambda: sae() + "#1", SECOND),
    "feature by its weights": (lambda: sae() + "/sae_weights.safetensors#1", SECOND),
}


@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_each_source_steers_and_reads_as_hooks_do(engine, name):
    source, directions, model = SOURCES[name][0](), SOURCES[name][1], tiny.model()
    engine.register("named", source)
    with steering_hooks(decoder_layers(model), [Steer(Vector(directions), 2)], len(PROMPT)):
        expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    for vector in (source, "named"):
        steer = {"type": "steer", "vector": vector, "strength": 2}
        [sample] = engine.generate(PROMPT, controls=[steer], max_tokens=1, logprobs=5)
        ids, values = zip(*sample.logprobs[0], strict=True)
        assert values == pytest.approx(expected[list(ids)].tolist(), abs=1e-4)
    [sample] = engine.generate(PROMPT, controls=[Probe(source, layer=1)], max_tokens=1)
    state = engine.hidden_states([PROMPT], [1], "last")[0][0]
    assert sample.readings[0][0] == pytest.approx(float(state @ ROWS[1] / ROWS[1].norm()), abs=1e-4)


def test_a_bare_direction_takes_its_block_from_the_control_and_cannot_be_saved_without_one(engine):
    path = saved("v.npy", ROWS[1].numpy())
    steers = Steer(path, 3, layers=[0]), Steer({0: ROWS[1]}, 3), Steer(path, 3)
    chosen, placed, everywhere = (engine.generate(PROMPT, controls=[x], seed=0, logprobs=1)[0].logprobs for x in steers)
    assert chosen == placed != everywhere
    with pytest.raises(RequestError, match="needs a layer"):
        engine.generate(PROMPT, controls=[Probe(path)])
    with pytest.raises(TiltError, match="no block"):
        Vector.load(path).save("out")
    assert not is_vector(Path(path))  # so no command overwrites it with another format


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        ({"hook_point": "blocks.8.hook_resid_pre"}, 7),
        ({"hook_name": "blocks.12.hook_resid_post", "metadata": None}, 12),
        ({"metadata": {"hook_name": "blocks.3.hook_mlp_out"}}, 3),
        ({"metadata": {"hook_name": "model.language_model.layers.5"}}, 5),
        ({"architecture": "transcoder", "hook_name": "x", "hook_name_out": "blocks.2.hook_mlp_out"}, 2),
    ],
)
def test_a_features_block_follows_from_its_hook(config, layer):
    vector = Vector.load(sae(config, ROWS.bfloat16()) + "#0")
    assert vector.layers == [layer] and torch.equal(vector.directions[layer], ROWS[0].bfloat16().float())


def test_a_changed_autoencoder_is_read_again(engine):
    find = core_of(engine).assets.vector
    assert find(sae() + "#0").layers == [1]
    assert torch.equal(find(sae(decoder=torch.ones(3, 32)) + "#0").directions[1], torch.ones(32))
    Path("sae/cfg.json").write_text('{"hook_name": "blocks.1.hook_resid_pre"}')
    assert find("sae#0").layers == [0]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "write", "unsafe_load"),
    [
        ("v.pt", lambda x: saved(x, {0: MakesAFolder()}), lambda x: torch.load(x, weights_only=False)),
        (
            "v.pt",
            lambda x: Path(x).write_bytes(pickle.dumps(MakesAFolder())),
            lambda x: pickle.loads(Path(x).read_bytes()),
        ),
        ("v.npy", lambda x: saved(x, np.array([MakesAFolder()])), lambda x: np.load(x, allow_pickle=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pickle_that_holds_code_is_refused_and_does_not_run(engine, name, write, unsafe_load):
    write(name)
    for control in (Steer(name), Probe(name, layer=0)):
        with pytest.raises(RequestError, match="is a pickle.*could run code"):
            engine.generate(PROMPT, controls=[control])
    with pytest.raises(TiltError, match="is a pickle.*could run code"):
        engine.register("named", name)
    assert not Path("ran").exists()
    unsafe_load(name)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved("v.pt", torch.ones(31)), "has width 31, and .* has width 32"),
        (lambda: saved("v.npy", np.ones((2, 33))), "has width 33"),
        (lambda: sae(decoder=torch.ones(4, 8)) + "#1", "has width 8"),
        (lambda: {"0": as_base64(torch.ones(64))}, "has width 64"),
        (lambda: saved("v.pt", torch.ones(3, 32)), "3 rows.*2 blocks; drop the first"),
        (lambda: saved("v.pt", torch.ones(2, 2, 32)), r"shape is \[2, 2, 32\]"),
        (lambda: saved("v.pt", torch.ones(1).expand(1 << 40)), "to 65,536"),
        (lambda: saved("v.pt", torch.ones(1, 1).expand(1 << 40, 32)), "the limit is 1,024"),
        (lambda: saved("v.pt", torch.full((32,), torch.nan)), "NaN or infinity"),
        (lambda: saved("v.npy", np.full(32, 1e300)), "NaN or infinity"),
        (lambda: sae(decoder=ROWS / 0) + "#1", "NaN or infinity"),
        (lambda: saved("v.npy", np.ones(32, complex)), "real numbers"),
        (lambda: saved("v.npy", np.array(["a"])), "real numbers"),
        (lambda: saved("v.pt", torch.ones(32, device="meta")), "dense tensor"),
        (lambda: saved("v.pt", {"weight": ROWS}), "block's number.*'weight'"),
        (lambda: saved("v.pt", 3.5), "not float"),
        (lambda: saved("v.pt", ROWS) + "#2", "no direction for block 2"),
        (lambda: saved("v.pt", ROWS[0]) + "#2", "end at 1"),
        (lambda: saved("v.pt", ROWS) + "#x", "number may follow #"),
        (sae, "one of its features, #0 to #1"),
        (lambda: sae() + "#2", "#0 to #1"),
        (lambda: sae({"hook_name": "blocks.0.hook_resid_pre"}) + "#0", "not at a block's output"),
        (lambda: sae({"hook_name": "blocks.1.attn.hook_z"}) + "#0", "hook_z', is not at a block's output"),
        (lambda: sae({}) + "#0", "does not name the hook"),
        (lambda: sae([]) + "#0", "cfg.json: it is not a JSON object"),
        (lambda: os.remove(sae() + "/cfg.json") or "sae#0", "cfg.json: No such file"),
        (lambda: os.mkdir("empty") or "empty#0", "no sae_weights.safetensors"),
        (lambda: {"0": [1.0] * 31 + [float("nan")]}, "block 0 holds NaN"),
        (lambda: {"0": [10**400] * 32}, "infinity"),
        (lambda: {"0": ["1"] * 32}, "only numbers"),
        (lambda: {"0": [True] * 32}, "only numbers"),
        (lambda: {"0": "A" * 10_001}, "not base64"),
        (lambda: {"0": "AAAA"}, "not base64 of little-endian float32"),
        (lambda: {"1": [1.0], "01": [1.0]}, "given twice"),
        (lambda: {"9" * 10_000: [1.0]}, "block's number"),
        (lambda: [[1.0], None], "block 1 has the shape"),
        (dict, "at least one"),
        (list, "shape"),
    ],
)
def test_a_bad_direction_is_refused_briefly_with_the_cause(engine, make, message):
    source = make()
    for control in ({"type": "steer", "vector": source}, {"type": "probe", "vector": source, "layer": 1}):
        with pytest.raises(RequestError, match=message) as raised:
            engine.generate(PROMPT, controls=[control])
        assert raised.value.field == "vector" and len(str(raised.value).replace(os.getcwd(), "")) < 300


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved("v.pt", ROWS),
        lambda: saved("v.pt", ROWS, _use_new_zipfile_serialization=False),
        lambda: saved("v.npy", ROWS.numpy()),
        lambda: sae() + "/sae_weights.safetensors",
    ],
)
def test_a_file_that_is_cut_off_is_refused(make):
    whole = (path := Path(make())).read_bytes()
    for size in range(len(whole) - 1, 8, -29):
        path.write_bytes(whole[:size])
        with pytest.raises(TiltError, match="cut off"):
            Vector.load(f"{path}#0")


def test_a_large_file_is_refused_unread(monkeypatch):
    monkeypatch.setattr(tensor_files, "MAX_BYTES", 100)
    with pytest.raises(TiltError, match="the limit is 100"):
        Vector.load(saved("v.pt", ROWS))


@pytest.mark.slow
def test_inline_vectors_do_not_pile_up():
    def count_after(values):
        engine.generate([Request(PROMPT, max_tokens=1, controls=[Steer({1: [x] * 32})]) for x in values])
        gc.collect()
        return sum(type(x) is Vector for x in gc.get_objects()), len(core_of(engine).runner.steering.vectors.values)

    engine = tiny.engine(max_batch=4, allow_paths=False)
    assert count_after(range(1, 40)) == count_after(range(40, 240))
