"""Every example in the last release's manual still runs, with tiny models under the names that it uses."""

import ast
import asyncio
import contextlib
import csv
import inspect
import json
import lzma
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import manual
import tiltlm
import tiny
from http_load import serving
from tiltlm.bench.random_models import SHAPES
from tiltlm.cli import main
from tiltlm_engine.controls import base

pytestmark = pytest.mark.checkpoint
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # loopback alone

RELEASE = "7e43acd"
PAGES = """README tutorial adapters batch bench commands constraints corpora deployment embedding evaluation guidance
heads kernels lexicons own-attribute own-controls pplm python requests sentiment server summaries tuning vectors weights
which-control"""
# These need another program or machine.
NEEDS_EXTERNAL = re.compile(r"vllm|sglang|docker|pip install|head-node")
TEXTS = [f"The {thing} is {mood}." for thing in ("lake", "road", "day", "key", "sea") for mood in ("calm", "wild")] * 4
MOODS = ["calm", "wild"] * 20


@pytest.fixture(scope="module")
def hub(tmp_path_factory, classifier_folder):
    """The causal model has GPT-2's tokenizer, since the examples name words that must be one token."""
    folder = tmp_path_factory.mktemp("hub")
    tokenizer = transformers.AutoTokenizer.from_pretrained(manual.CAUSAL_MODELS[0])
    tokenizer.chat_template = tiny.tokenizer().chat_template
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(folder / "causal")
    tokenizer.save_pretrained(folder / "causal")
    labels = {"id2label": {0: "contradiction", 1: "entailment"}, "label2id": {"contradiction": 0, "entailment": 1}}
    nli_model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier_folder, **labels)
    nli_model.save_pretrained(shutil.copytree(classifier_folder, folder / "nli"))
    causal_names = [*manual.CAUSAL_MODELS, "openai-community/gpt2-medium", "openai-community/gpt2-large"]
    models = dict.fromkeys(causal_names, folder / "causal") | {manual.CLASSIFIER: classifier_folder}
    models["facebook/bart-large-mnli"] = folder / "nli"
    models["facebook/bart-large-cnn"] = tiny.save_model(folder / "bart", tiny.seq2seq("bart", max_length=12))
    return folder / "causal", manual.make_hub_cache(folder, models)


@pytest.fixture
def namespace(hub, tmp_path, monkeypatch):
    """Creates the files that the examples assume, and returns the variables that they assume."""
    folder, settings = hub
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    monkeypatch.setitem(SHAPES, "gpt2-medium", SHAPES["tiny"])
    monkeypatch.setattr(base, "_TYPES", dict(base._TYPES))  # an example registers its controls
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv(name, value)
    engine = tiltlm.Engine(folder)
    vector = tiltlm.train_vector(engine, toward=TEXTS[::2], away=TEXTS[1::2], steps=2)
    head = tiltlm.train_head(engine, TEXTS, ["positive", "negative"] * 20)
    monkeypatch.setattr("tiltlm_engine.assets.registry._packaged", {"vector": [vector], "head": [head]}.get)

    shutil.copytree(manual.ROOT / "examples", "examples")
    shutil.copy("examples/products.csv", ".")
    for name in ("formal", "pirate", "cooking"):
        vector.save(f"{name}.safetensors")
    tiltlm.corpus_from_texts([tiny.TEXT], engine.tokenizer).save("abstracts.safetensors")
    article = "The Sunday trade ban hurt shops. The lake is calm."
    files = {"abstracts.txt": tiny.TEXT, "notes/a.txt": tiny.TEXT, "page.txt": tiny.TEXT, "article.txt": article}
    files |= {"sport.txt": "\n".join(TEXTS[::2]), "science.txt": "\n".join(TEXTS[1::2]), "military.txt": "army\nwar\n"}
    files |= {"prompts.txt": "The lake\nThe road\n", "prompts.csv": "prompt\n" + "The lake\n" * 12}
    files |= {"abstracts.csv": "abstract\n" + tiny.TEXT, "norms.csv": "word,valence\ncalm,8\nstorm,2\nlake,6\n"}
    files["reviews.csv"] = "text,label\n" + "".join(f"{x},{y}\n" for x, y in zip(TEXTS, MOODS, strict=True))
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("abstracts.txt.xz").write_bytes(lzma.compress(tiny.TEXT.encode()))

    model, logits = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.randn(2, 64)
    variables = {"engine": engine, "model": model, "tokenizer": engine.tokenizer, "article": article}
    variables |= {"inputs": engine.tokenizer("The lake", return_tensors="pt"), "texts": TEXTS, "labels": MOODS}
    variables |= {"formal_texts": TEXTS[::2], "casual_texts": TEXTS[1::2]}
    variables |= {"logits": logits, "clean": logits, "steered": -logits, "valence": torch.rand(64)}
    return variables | {name: getattr(tiltlm, name) for name in tiltlm.__all__}


def released_blocks(page):
    path = "README.md" if page == "README" else f"docs/{page}.md"
    git_show = subprocess.run(["git", "show", f"{RELEASE}:{path}"], cwd=manual.ROOT, capture_output=True, text=True)
    if git_show.returncode:
        pytest.skip(f"needs a clone with the history back to {RELEASE}")
    return [
        (language, text) for language, text in manual.parse_code_blocks(git_show.stdout) if language in ("python", "sh")
    ]


def expand_shell_block(text):
    """Returns a shell block's commands, with `for` loops unrolled."""

    def unroll(loop):
        return "".join(loop[3].replace(f"${loop[1]}", value) for value in loop[2].split())

    text = re.sub(r"for (\w+) in (.*?); do\n(.*?)done\n", unroll, text.replace("\\\n", ""), flags=re.DOTALL)
    return [shlex.split(line, comments=True) for line in text.splitlines() if not NEEDS_EXTERNAL.search(line)]


def run_python(text, namespace, stack):
    """Runs a Python example in `namespace`, after any set-up that it needs."""
    if "sample_pair" in text:  # whose two calls take random numbers of different shapes
        text = text.replace("ids = sample_pair", "uniform = uniform[:, None].repeat(1, 2)\nids = sample_pair")
        namespace["uniform"] = torch.rand(2)
    if "@register_control" in text:  # the page's next example loads it as a plug-in
        Path("examples/my_controls.py").write_text(text)
        return
    if "read_parquet" in text:
        Path("prompts").mkdir()
        pytest.importorskip("pandas").DataFrame({"prompt": TEXTS[:2]}).to_parquet("prompts/0.parquet")
        ray = pytest.importorskip("ray")
        ray.init("local", num_cpus=4, include_dashboard=False)  # two for its actors, and room to read and write
        stack.callback(ray.shutdown)
    scope = dict(namespace) if "async with" in text else namespace  # that example closes its `engine`
    if inspect.iscoroutine(result := eval(compile(text, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope)):
        asyncio.run(result)


def supply_inputs(words):
    """Creates the files that a command expects from the user, and removes an earlier example's conflicting output."""
    if "--sheet" in words:
        shutil.copy("steer.jsonl", "steered.jsonl")
    if "--key" in words:
        header, *rows = csv.reader(Path("sheet.csv").read_text("utf-8-sig").splitlines(keepends=True))
        for name in ("first-rater.csv", "second-rater.csv"):
            with open(name, "w", newline="") as file:
                csv.writer(file).writerows([header, *([*row[:-2], k % 5, k % 3] for k, row in enumerate(rows))])
    if "--ray" in words:
        Path("results.jsonl").unlink()


@pytest.mark.parametrize("page", PAGES.split())
def test_every_example_runs(page, namespace, capsys, monkeypatch):
    num_run, address = 0, ":8000"
    with contextlib.ExitStack() as stack:

        def serve(*flags):
            return f":{stack.enter_context(serving(*flags, env=os.environ))[1]}"

        for language, text in released_blocks(page):
            if language == "python" and not NEEDS_EXTERNAL.search(text):
                run_python(text.replace(":8000", address), namespace, stack)
                num_run += 1
            for words in expand_shell_block(text) if language == "sh" else ():
                address = serve() if "--url" in words else address
                words, num_run = [word.replace(":8000", address) for word in words], num_run + 1
                if words[0] == "export":
                    for setting in words[1:]:
                        monkeypatch.setenv(*setting.split("=", 1))
                elif words[0] == "curl":
                    assert json.loads(subprocess.check_output(words))["choices"]
                elif words[1] == "serve":
                    address = serve(*words[2:])
                else:
                    supply_inputs(words)
                    arguments, redirect = (words[1:-2], words[-1]) if ">" in words else (words[1:], os.devnull)
                    capsys.readouterr()
                    with pytest.raises(SystemExit) as exited:
                        main(arguments)
                    out, err = capsys.readouterr()
                    Path(redirect).write_text(out)
                    # A comparison of two runs exits with 1 if the second was slower.
                    assert exited.value.code in ((0, 1) if "old.json" in arguments else (0,)), (words, err)
    assert num_run
