"""The page, in a real browser."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

import tiny
from batches import records
from served import served, stocked_engine
from tiltlm import PPMI, Request, StepControl, register_control
from tiltlm.tuning.trials import knob
from tiltlm_engine.controls.base import _TYPES
from tiltlm_engine.requests.request import unsteered

MARKUP = '<img src=x onerror="window.ran=1"><b>é</b>'
PROMPT = 'The lake\'s "$(key)" \\ é'
FILLS = dict.fromkeys(("ppmi", "bag"), ("#words", "cipher, key")) | {"guidance": ("#against", "A key")}
FILLS |= {"logit_bias": ("#bias", "9=4, 12=-1")}


@register_control("markup")
@dataclass(frozen=True)
class Markup(StepControl):
    def adjust(self, logits, rows):
        tokens = [*tiny.tokenizer().encode(MARKUP), 0]
        return logits.scatter_(1, torch.tensor([[tokens[len(row.output_ids)]] for row in rows]), 1e4)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome") or playwright.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("needs Chromium on PATH, or `playwright install chromium`")
        with playwright.chromium.launch(executable_path=path) as launched:
            yield launched


@pytest.fixture
def visit(browser):
    with contextlib.ExitStack() as stack:
        faults, strangers = [], []

        def opened(engine=None, key="key", width=1280):
            running = stack.enter_context(contextlib.ExitStack())
            server = running.enter_context(served(engine, host=FastAPI(), api_key="key"))
            context = browser.new_context(viewport={"width": width, "height": 800})
            page = stack.enter_context(context).new_page()
            context.grant_permissions(["clipboard-read", "clipboard-write"])
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda asked: asked.url.startswith(server.url) or strangers.append(asked.url))
            expect.set_options(timeout=60_000)
            page.goto(server.url)
            page.server, page.stop_server = server, running.close
            if key:
                enter_key(page, key)
                expect(page.locator("#model")).to_have_text("tiny")
            return page

        yield opened
        assert not faults and not strangers


@pytest.fixture
def page(visit):
    page = visit()
    page.uncheck("#chat")
    page.fill("#prompt", "The lake"), page.fill("#seed", "3"), page.fill("#tokens", "8")
    page.click("#request summary"), page.click("#recipes summary")
    return page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def texts(page):
    expect(page.locator("#run")).to_have_attribute("aria-disabled", "false")
    return page.locator("section p > span[id]").all_text_contents()


def generate(page):
    page.click("#run")
    return [*texts(page), page.text_content("#error")]


def request(page):
    return json.loads(page.input_value("#json"))


def set_json(page, **fields):
    page.fill("#json", json.dumps(request(page) | fields))


def every_method(page):
    for method in page.locator("#method option").evaluate_all("options => options.map(option => option.value)"):
        page.select_option("#method", method)
        if fill := FILLS.get(method):
            page.fill(*fill)
        yield method


def stocked():
    (engine := stocked_engine()).register("sentiment", tiny.vector(1))
    return engine


def test_both_sides_are_the_engines_text_with_the_lifted_words_marked(page):
    page.select_option("#method", "ppmi")
    page.fill("#words", "database"), page.fill("#strength", "9"), page.fill("#tokens", "48")
    engine, control = stocked_engine(), PPMI("notes", "database", strength=9)
    plain, steered = (engine.generate("The lake", controls=x, seed=3, max_tokens=48)[0] for x in ([], [control]))
    assert generate(page) == [plain.text, steered.text, ""]
    marked = page.locator("#steered mark").all_text_contents()
    assert marked and all(any(word in x for word in ("tables", "index", "query", "a")) for x in marked)
    assert not page.locator("#plain mark").count()


@pytest.mark.parametrize("chat", [False, True])
def test_what_is_copied_gives_the_same_text_for_every_method(visit, chat, model_folder, run):
    page, types = visit(stocked()), set()
    page.set_checked("#chat", chat), page.click("#request summary")
    page.fill("#prompt", PROMPT), page.fill("#tokens", "6"), page.fill("#seed", "")
    if chat:
        page.fill("#system", "It's $HOME `id`")
    Path("path/to").mkdir(parents=True)
    Path("path/to/notes").write_text(tiny.TEXT)
    for name, asset in {"mood": tiny.head(), "calm": tiny.vector(), "sentiment": tiny.vector(1)}.items():
        asset.save(f"path/to/{name}")
    Path("tiny").symlink_to(model_folder)
    for method in every_method(page):
        _, steered, error = generate(page)
        assert not error, method
        page.click("[data-copy=json]")
        copied = json.loads(page.evaluate("navigator.clipboard.readText()"))
        types.add(copied["controls"][0]["type"])
        route = "/v1/chat/completions" if chat else "/v1/completions"
        replies = [page.server.fetch(route, copied, {"authorization": "Bearer key"})[1]]
        if shutil.which("curl"):
            environment = {"PATH": os.environ["PATH"], "TILTLM_API_KEY": "key"}
            replies.append(json.loads(subprocess.check_output(page.input_value("#curl"), shell=True, env=environment)))
        found = [own["message"]["content"] if chat else own["text"] for x in replies for own in x["choices"]]

        exec(page.input_value("#python"), scope := {})
        Path("prompts.txt").write_text(json.dumps({"prompt": PROMPT, "seed": copied["seed"]}))
        run(*shlex.split(page.input_value("#batch").replace("\\\n", ""))[1:], "--overwrite")
        assert {*found, scope["samples"][0].text, records("results.jsonl")[0]["text"]} == {steered}, method
    assert types == {name for name, kind in _TYPES.items() if kind.__module__.startswith("tiltlm_engine")}


def test_several_strengths_are_multiples_of_each_methods_own(visit):
    page, engine = visit(stocked()), stocked()
    page.fill("#tokens", "2"), page.check("#sweep"), page.fill("#scales", "0.5 3")
    for method in every_method(page):
        asked, (*shown, error) = Request.from_dict(request(page)), generate(page)
        if not (name := knob(asked.controls[0])):
            assert "No control here has a strength" in error
            continue
        strengths = [getattr(asked.controls[0], name) * scale for scale in (0.5, 3)]
        assert page.locator("section small").all_text_contents()[1:] == [f"strength {x:g}" for x in strengths], method
        tried = [replace(asked, controls=[replace(asked.controls[0], **{name: x})]) for x in strengths]
        assert shown == [own.text for own in engine.generate([unsteered(asked), *tried])], method
    page.get_by_role("button", name="Use this strength").last.click()
    assert page.input_value("#strength") == "3" and len(generate(page)) == 3


def test_edits_by_hand_are_kept_and_shown(page):
    set_json(page, top_p=0.5, top_k=7, controls=[{"type": "niwf", "once": False}, {"type": "markup"}])
    page.fill("#strength", "2"), page.fill("#prompt", "A key")
    page.select_option("#method", "lookahead"), page.select_option("#method", "niwf")
    expected = {"top_p": 0.5, "controls": [{"type": "niwf", "once": False, "strength": 2}, {"type": "markup"}]}
    assert request(page).items() >= expected.items() and page.input_value("#top-k") == "7"


def test_the_sentiment_stays_across_methods_and_visits(page):
    page.select_option("#method", "valence"), page.select_option("#target", label="negative")
    for method, field in (("lookahead", "label"), ("niwf", None), ("sentiment", "target"), ("dynamic", "label")):
        page.select_option("#method", method)
        assert not field or "negative" in page.text_content(f"#{field} option:checked"), method
    before = request(page)
    page.goto(page.server.url + "/health"), page.go_back()
    expect(page.locator("#label option:checked")).to_have_text("mood: negative")
    assert request(page) == before


@pytest.mark.parametrize("width", [1280, 360])
def test_the_keyboard_alone_holds_a_chat_with_two_controls(visit, width):
    page = visit(width=width)

    def go_to(selector, key=None, text=None):
        for _ in range(80):
            if page.locator(f"{selector}:focus").count():
                return page.keyboard.type(text) if text else page.keyboard.press(key)
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {selector}")

    go_to("#tokens", text="5"), go_to("#add", "Enter"), page.keyboard.press("Home"), page.keyboard.press("ArrowDown")
    expect(page.locator("#method-2")).to_be_focused()
    go_to("#words-2", text="cipher"), go_to("#sweep", "Space"), go_to("#run", "Enter")
    shown, asked = texts(page), request(page)
    expect(page.locator("#run")).to_be_focused()
    assert len(shown) == 4 and asked["controls"][1] == {"type": "ppmi", "corpus": "notes", "context": ["cipher"]}
    lefts = {own.bounding_box()["x"] for own in page.locator("section").all()}
    assert len(lefts) == (4 if width > 1000 else 1)

    go_to("section:nth-child(3) button:last-child", "Enter")
    page.keyboard.type("And?"), page.keyboard.press("Control+Enter")
    turns = [*asked["messages"], {"role": "assistant", "content": shown[2]}, {"role": "user", "content": "And?"}]
    [right] = stocked_engine().generate([Request.from_dict(asked | {"messages": turns})])
    assert texts(page)[2] == right.text and page.locator("#turns li").count() == 2

    go_to("#remove-2", "Enter"), expect(page.locator("#add")).to_be_focused()
    go_to("#request summary", "Enter"), go_to("#recipes summary", "Enter"), go_to("[data-copy=python]", "Enter")
    assert page.evaluate("navigator.clipboard.readText()").startswith("from tiltlm import Engine, NIWF\n")
    fields = page.locator("input, select, textarea, button, summary").locator("visible=true").all()
    assert min(own.bounding_box()["height"] for own in fields) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_what_is_missing_is_named_with_its_remedy(visit):
    page = visit(tiny.engine(), key=None)
    expect(page.locator("#error")).to_contain_text("needs an API key")
    for wrong in ("other", "ключ"):
        enter_key(page, wrong)
        assert "did not accept that API key" in generate(page)[-1]
    enter_key(page, "key")
    expect(page.locator("#model")).to_have_text("tiny")
    for method, remedy in {"ppmi": "--corpus", "steer": "--vector", "pplm": "--head", "sentiment": "valence"}.items():
        page.select_option("#method", method)
        assert remedy in page.text_content(".lack") == generate(page)[-1]
    page.select_option("#method", "bag"), page.fill("#words", "key, xylophone"), page.fill("#tokens", "2")
    assert not generate(page)[-1] and "xylophone" in page.text_content("#warnings")
    page.stop_server()
    assert "`tiltlm serve` is running" in generate(page)[-1]


def test_json_of_the_wrong_shape_is_named_and_kept(page):
    for text in ("", "{", "null", "[]", '{"type": "niwf"}', '{"prompt": "", "controls": {}}', '{"messages": [7]}'):
        page.fill("#json", text), page.fill("#strength", "2")
        assert generate(page)[-1].startswith('The box "The whole request as JSON" takes'), text
        assert page.input_value("#json") == text
    page.click("#reset")
    assert not generate(page)[-1]


def test_output_prompts_and_errors_stay_text(page):
    set_json(page, prompt=MARKUP, max_tokens=99, controls=[{"type": "markup"}])
    assert generate(page)[1] == MARKUP
    set_json(page, messages=[{"role": MARKUP, "content": MARKUP}], controls=[{"type": "niwf", "corpus": MARKUP}])
    set_json(page, prompt=None, messages=[{"role": "assistant", "content": MARKUP}], controls=[{"type": "<b>"}])
    assert "'<b>'" in generate(page)[2]
    assert not page.locator("img, b").count() and page.evaluate("window.ran") is None


def test_text_streams_and_stop_frees_the_request_and_keeps_the_focus(page):
    set_json(page, max_tokens=1000, controls=[{"type": "held_step"}, {"type": "logit_bias", "bias": {"0": -99}}])
    page.press("#run", "Enter")
    expect(page.locator("#steered")).not_to_be_empty()
    page.press("#stop", "Enter")
    page.server.wait_until_idle()
    assert len(texts(page)[1]) < 1000 and not page.text_content("#error")
    expect(page.locator("#stop")).to_be_focused()
