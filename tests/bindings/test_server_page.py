"""Tests of the server's web page, in a real browser."""

import contextlib
import json
import math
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
from batches import read_records
from live_server import register_assets, run_server
from scripted import scripted_engine
from tiltlm import (
    NIWF,
    PPMI,
    Constraint,
    Engine,
    LogitBias,
    Preset,
    Probe,
    Request,
    Steer,
    StepControl,
    register_control,
)
from tiltlm.tuning.trials import strength_field
from tiltlm_engine.controls.base import _TYPES
from tiltlm_engine.requests.request import effective_top_k, without_controls

MARKUP = '<img src=x onerror="window.ran=1"><b>é</b>'
PROMPT = 'The lake\'s "$(key)" \\ é'
FIELD_INPUTS = dict.fromkeys(("ppmi", "bag"), ("#words", "cipher, key")) | {"guidance": ("#against", "A key")}
FIELD_INPUTS |= {"logit_bias": ("#bias", "9=4, 12=-1")}


@register_control("markup")
@dataclass(frozen=True)
class Markup(StepControl):
    def adjust(self, logits, rows):
        tokens = [*tiny.tokenizer().encode(MARKUP), 0]
        return logits.scatter_(1, torch.tensor([[tokens[len(row.output_ids)]] for row in rows]), 1e4)


@register_control("no_score")
@dataclass(frozen=True)
class NoScore(StepControl):
    def adjust(self, logits, rows):
        return logits.fill_(-torch.inf)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome") or playwright.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("needs Chromium on PATH, or `playwright install chromium`")
        with playwright.chromium.launch(executable_path=path) as launched:
            yield launched


@pytest.fixture(scope="module")
def server(model_folder):
    """Clients know the model as "tiny", which is not where it was loaded from."""
    with run_server(
        with_page_assets(Engine(model_folder, device="cpu", dtype="float32")), parent_app=FastAPI(), api_key="key"
    ) as running:
        yield running


@pytest.fixture(scope="module")
def offline():
    return with_page_assets(tiny.engine())


@pytest.fixture
def visit(browser, server):
    with contextlib.ExitStack() as stack:
        page_errors, external_urls = [], []

        def open_page(target=server, key="key", width=1280):
            context = browser.new_context(viewport={"width": width, "height": 800 if width > 1000 else 640})
            page = stack.enter_context(context).new_page()
            context.grant_permissions(["clipboard-read", "clipboard-write"])
            page.on("pageerror", lambda error: page_errors.append(error))
            page.on("request", lambda call: call.url.startswith(target.url) or external_urls.append(call.url))
            expect.set_options(timeout=60_000)
            page.goto(target.url)
            if key:
                enter_key(page, key)
                expect(page.locator("#model")).to_have_text("tiny")
            return page

        yield open_page
        assert not page_errors and not external_urls


@pytest.fixture
def chat(visit):
    page = visit()
    page.click("#request summary")
    set_json(page, messages=[{"role": "user", "content": "The lake"}], seed=3, max_tokens=8)
    return page


@pytest.fixture
def page(chat):
    chat.uncheck("#chat")
    return chat


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def wait_for_outputs(page):
    expect(page.locator("#run")).to_have_attribute("aria-disabled", "false")
    return page.locator("section p > span[id]").all_text_contents()


def generate(page):
    """Clicks Generate, and returns each pane's outputs followed by the error text."""
    page.click("#run")
    return [*wait_for_outputs(page), page.text_content("#error")]


def read_request(page):
    return json.loads(page.input_value("#json"))


def set_json(page, **fields):
    page.fill("#json", json.dumps(read_request(page) | fields))


def select_each_method(page):
    for method in page.locator("#method option").evaluate_all("options => options.map(option => option.value)"):
        page.select_option("#method", method)
        if fill := FIELD_INPUTS.get(method):
            page.fill(*fill)
        yield method


def with_page_assets(engine):
    register_assets(engine).register("sentiment", tiny.vector(1))
    return engine


def click_button(page, name, index=-1):
    page.get_by_role("button", name=name).nth(index).click()


def message_contents(page):
    return [turn["content"] for turn in read_request(page)["messages"]]


def in_view(page, selector):
    box = page.locator(selector).bounding_box()
    return box["height"] > 0 and box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"] + 1


def test_both_sides_are_the_engines_text_with_the_lifted_words_marked(page, offline):
    page.select_option("#method", "ppmi")
    page.fill("#words", "database"), page.fill("#strength", "9"), page.fill("#tokens", "48")
    control = PPMI("notes", "database", strength=9)
    plain, steered = (offline.generate("The lake", controls=x, seed=3, max_tokens=48)[0] for x in ([], [control]))
    assert generate(page) == [plain.text, steered.text, ""]
    marked = page.locator("#steered mark").all_text_contents()
    assert marked and all(any(word in x for word in ("tables", "index", "query", "a")) for x in marked)
    assert not page.locator("#plain mark").count()


def test_a_probe_colours_both_sides_and_each_token_shows_a_vectors_effect(page, offline):
    controls = [{"type": "steer", "vector": "calm"}, {"type": "probe", "vector": "sentiment", "layer": 0}]
    set_json(page, controls=[*controls, {"type": "constraint", "regex": "[a-z]{60}"}], max_tokens=12)
    probe = Probe("sentiment", layer=0)
    steering = [Steer("calm"), probe, Constraint(regex="[a-z]{60}")]
    [steered] = offline.generate("The lake", controls=steering, seed=3, max_tokens=12, lift=True)
    assert generate(page)[1:] == [steered.text, ""] and page.locator("#plain .reading").count()
    script = "spans => spans.map(span => [span.title, getComputedStyle(span).backgroundColor])"
    titles, colours = zip(*page.locator("#steered .reading").evaluate_all(script), strict=True)
    factors, readings = zip(*(map(float, x.split(" times as likely, reading ")) for x in titles), strict=True)
    assert readings == pytest.approx(steered.readings[0][1:], rel=0.01, abs=1e-4)
    assert factors == pytest.approx([math.exp(lift) for lift in steered.token_lifts[:-1]], rel=0.01)
    opacities = [float(colour.rstrip(")").split(",")[-1]) for _, colour in sorted(zip(readings, colours, strict=True))]
    assert opacities == sorted(opacities) and opacities[0] < opacities[-1]
    expect(page.locator("#legend")).to_contain_text("readings run from")


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_what_is_copied_gives_the_same_text_for_every_method(visit, server, offline, chat, run):
    page, types = visit(), set()
    page.set_checked("#chat", chat), page.click("#request summary")
    page.fill("#prompt", PROMPT), page.fill("#tokens", "6"), page.fill("#seed", "")
    if chat:
        page.fill("#system", "It's $HOME `id`")
    Path("path/to").mkdir(parents=True)
    Path("path/to/notes").write_text(tiny.TEXT)
    for name, asset in {"mood": tiny.head(), "calm": tiny.vector(), "sentiment": tiny.vector(1)}.items():
        asset.save(f"path/to/{name}")
    for method in select_each_method(page):
        _, steered, error = generate(page)
        assert not error, method
        page.click("[data-copy=json]")
        copied = json.loads(page.evaluate("navigator.clipboard.readText()"))
        types.add(copied["controls"][0]["type"])
        route = "/v1/chat/completions" if chat else "/v1/completions"
        replies = [server.fetch(route, copied, {"authorization": "Bearer key"})[1]]
        if shutil.which("curl"):
            environment = {"PATH": os.environ["PATH"], "TILTLM_API_KEY": "key"}
            replies.append(json.loads(subprocess.check_output(page.input_value("#curl"), shell=True, env=environment)))
        choices = [choice for reply in replies for choice in reply["choices"]]
        results = [choice["message"]["content"] if chat else choice["text"] for choice in choices]

        exec(page.input_value("#python"), scope := {})
        Path("prompts.txt").write_text(json.dumps({"prompt": PROMPT, "seed": copied["seed"]}))
        run(*shlex.split(page.input_value("#batch").replace("\\\n", ""))[1:], "--overwrite")
        Path("preset.json").write_text(page.input_value("#preset"))
        question = {"messages": copied["messages"][-1:]} if chat else {"prompt": PROMPT}
        preset = Preset.load("preset.json").checked(offline)
        results.append(offline.generate(**preset.apply(question), seed=copied["seed"])[0].text)
        assert {*results, scope["samples"][0].text, read_records("results.jsonl")[0]["text"]} == {steered}, method
    assert types == {name for name, kind in _TYPES.items() if kind.__module__.startswith("tiltlm_engine")}


@pytest.mark.slow
def test_several_strengths_are_multiples_of_each_methods_strength(visit, offline):
    page = visit()
    page.fill("#tokens", "2"), page.check("#sweep"), page.fill("#scales", "0.5 3")
    for method in select_each_method(page):
        sent, (*outputs, error) = Request.from_dict(read_request(page)), generate(page)
        if not (name := strength_field(sent.controls[0])):
            assert "No control here has a strength" in error
            continue
        strengths = [getattr(sent.controls[0], name) * scale for scale in (0.5, 3)]
        assert page.locator("section small").all_text_contents()[1:] == [f"strength {x:g}" for x in strengths], method
        variants = [replace(sent, controls=[replace(sent.controls[0], **{name: x})]) for x in strengths]
        assert outputs == [sample.text for sample in offline.generate([without_controls(sent), *variants])], method
    click_button(page, "Use this strength")
    assert page.input_value("#strength") == "3" and len(generate(page)) == 3


@pytest.mark.slow
def test_edits_by_hand_are_kept_and_shown(page):
    set_json(page, top_p=0.5, top_k=7, controls=[{"type": "niwf", "once": False}, {"type": "markup"}])
    page.fill("#strength", "2"), page.fill("#prompt", "A key")
    page.select_option("#method", "lookahead"), page.select_option("#method", "niwf")
    expected = {"top_p": 0.5, "controls": [{"type": "niwf", "once": False, "strength": 2}, {"type": "markup"}]}
    assert read_request(page).items() >= expected.items() and page.input_value("#top-k") == "7"


@pytest.mark.slow
def test_the_sentiment_stays_across_methods_and_visits(page, server):
    page.select_option("#method", "valence"), page.select_option("#target", label="negative")
    for method, field in (("lookahead", "label"), ("niwf", None), ("sentiment", "target"), ("dynamic", "label")):
        page.select_option("#method", method)
        assert not field or "negative" in page.text_content(f"#{field} option:checked"), method
    before = read_request(page)
    page.goto(server.url + "/health"), page.go_back()
    expect(page.locator("#label option:checked")).to_have_text("mood: negative")
    assert read_request(page) == before


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_keyboard_alone_holds_a_chat_with_two_controls(visit, offline, width):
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
    outputs, sent = wait_for_outputs(page), read_request(page)
    expect(page.locator("#run")).to_be_focused()
    assert len(outputs) == 4 and sent["controls"][1] == {"type": "ppmi", "corpus": "notes", "context": ["cipher"]}
    lefts = {pane.bounding_box()["x"] for pane in page.locator("section").all()}
    assert len(lefts) == (4 if width > 1000 else 1)

    go_to("section:nth-child(3) .samples button", "Enter")
    page.keyboard.type("And?"), page.keyboard.press("Control+Enter")
    turns = [*sent["messages"], {"role": "assistant", "content": outputs[2]}, {"role": "user", "content": "And?"}]
    [expected] = offline.generate([Request.from_dict(sent | {"messages": turns})])
    assert wait_for_outputs(page)[2] == expected.text and page.locator("#turns li").count() == 2

    go_to("#remove-2", "Enter"), expect(page.locator("#add")).to_be_focused()
    go_to("#request summary", "Enter"), go_to("#recipes summary", "Enter"), go_to("[data-copy=python]", "Enter")
    assert page.evaluate("navigator.clipboard.readText()").startswith("from tiltlm import Engine, NIWF\n")
    fields = page.locator("input, select, textarea, button, summary").locator("visible=true").all()
    assert min(field.bounding_box()["height"] for field in fields) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.slow
def test_what_is_missing_is_named_with_its_remedy(visit, request):
    running = contextlib.ExitStack()
    request.addfinalizer(running.close)
    page = visit(running.enter_context(run_server(tiny.engine(), api_key="key")), key=None)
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
    running.close()
    assert "`tiltlm serve` is running" in generate(page)[-1]


@pytest.mark.slow
def test_json_of_the_wrong_shape_is_named_and_kept(page):
    for text in ("", "{", "null", "[]", '{"type": "niwf"}', '{"prompt": "", "controls": {}}', '{"messages": [7]}'):
        page.fill("#json", text), page.fill("#strength", "2")
        cause = {"": "The box is empty", "{": "This is not JSON"}.get(text, "The box takes one object")
        assert page.text_content("#json-error").startswith(cause), text
        assert page.input_value("#json") == text
    assert generate(page) == [""] and "must be fixed" in page.text_content("#status")
    page.click("#reset")
    assert not page.text_content("#json-error") and read_request(page)["controls"] == [{"type": "niwf", "strength": 2}]
    assert not generate(page)[-1]


def test_output_prompts_and_errors_stay_text(page):
    set_json(page, prompt=MARKUP, max_tokens=99, controls=[{"type": "markup"}])
    assert generate(page)[1] == MARKUP
    set_json(page, messages=[{"role": MARKUP, "content": MARKUP}], controls=[{"type": "niwf", "corpus": MARKUP}])
    set_json(page, prompt=None, messages=[{"role": "assistant", "content": MARKUP}], controls=[{"type": "<b>"}])
    assert "'<b>'" in generate(page)[2]
    assert not page.locator("img, b").count() and page.evaluate("window.ran") is None


def test_text_streams_and_stop_frees_the_request_and_keeps_the_focus(page, server):
    set_json(page, max_tokens=1000, controls=[{"type": "held_step"}, {"type": "logit_bias", "bias": {"0": -99}}])
    page.press("#run", "Enter")
    expect(page.locator("#steered")).not_to_be_empty()
    page.press("#stop", "Enter")
    server.wait_until_idle()
    assert len(wait_for_outputs(page)[1]) < 1000 and not page.text_content("#error")
    expect(page.locator("#stop")).to_be_focused()


@pytest.mark.parametrize("reload", [True, False])
@pytest.mark.slow
def test_a_control_takes_the_file_that_the_server_has_gained(visit, reload):
    incomplete = [{"type": "ppmi", "context": ["key"]}, {"type": "steer", "strength": 2}, {"type": "lookahead"}]
    with run_server(engine := tiny.engine()) as target:
        page = visit(target, key=None)
        expect(page.locator("#model")).to_have_text("tiny")
        page.click("#request summary"), set_json(page, controls=incomplete, max_tokens=2)
        assert page.locator(".lack").count() == 3
        register_assets(engine)
        if reload:
            page.reload()
            expect(page.locator("#corpus option:checked")).to_have_text("notes")
        assert not generate(page)[-1] and not page.locator(".lack").count()
    gained = [{"corpus": "notes"}, {"vector": "calm"}, {"head": "mood", "label": "negative"}]
    assert read_request(page)["controls"] == [x | y for x, y in zip(incomplete, gained, strict=True)]


@pytest.mark.slow
def test_answering_keeps_the_next_question_and_the_system_message(chat):
    plain, steered, _ = generate(chat)
    chat.fill("#prompt", "And then?"), chat.fill("#system", "Be brief")
    click_button(chat, "Answer this reply")
    assert message_contents(chat) == ["Be brief", "The lake", steered, "And then?"]
    chat.fill("#prompt", "The lake"), click_button(chat, "Answer this reply", 0)
    assert message_contents(chat) == ["Be brief", "The lake", plain, "The lake"]


@pytest.mark.slow
def test_a_chat_comes_back_when_it_is_ticked_again(chat):
    turns = [{"role": role, "content": role, "name": "A"} for role in ("system", "user", "assistant", "user")]
    guidance = {"type": "guidance", "against": [turns[0], {"role": "user", "content": "B"}]}
    set_json(chat, messages=turns, controls=[guidance])
    before = read_request(chat)
    chat.uncheck("#chat"), chat.reload()
    assert (read_request(chat)["prompt"], read_request(chat)["controls"][0]["against"]) == ("user", "B")
    enter_key(chat, "key"), chat.check("#chat")
    assert read_request(chat) == before


def test_a_system_message_adds_no_turn_after_one_that_is_to_be_continued(chat):
    set_json(chat, messages=[{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}])
    chat.fill("#system", "C")
    assert message_contents(chat) == ["C", "A", "B"]


@pytest.mark.slow
def test_using_a_strength_changes_nothing_else(page):
    ppmi = {"type": "ppmi", "corpus": "notes", "context": ["key"], "strength": 2}
    set_json(page, controls=[{"type": "grounded"}, ppmi])
    page.check("#sweep"), page.fill("#scales", "3"), generate(page)
    page.click("#add"), page.select_option("#method-3", "ban"), page.fill("#words-3", "lake")
    page.fill("#words-2", "cipher"), page.click("#remove"), click_button(page, "Use this strength")
    kept = [
        {"type": "ppmi", "corpus": "notes", "context": ["cipher"], "strength": 6},
        {"type": "ban", "phrases": ["lake"]},
    ]
    assert read_request(page)["controls"] == kept
    page.click("#remove"), click_button(page, "Use this strength")
    assert read_request(page)["controls"] == kept[1:] and "no longer" in page.text_content("#status")


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.slow
def test_what_is_typed_while_the_json_is_broken_enters_it_once_it_is_fixed(chat, reload):
    before = read_request(chat)
    chat.fill("#json", "{")
    chat.fill("#prompt", "A key"), chat.fill("#strength", "7"), chat.select_option("#counts", label="notes")
    if reload:
        chat.reload(), enter_key(chat, "key")
        expect(chat.locator("#model")).to_have_text("tiny")
    assert (chat.input_value("#prompt"), chat.input_value("#json")) == ("A key", "{")
    chat.fill("#json", json.dumps(before | {"top_p": 0.5}))
    controls = [{"type": "niwf", "strength": 7, "corpus": "notes"}]
    messages = [{"role": "user", "content": "A key"}]
    assert read_request(chat) == before | {"top_p": 0.5, "messages": messages, "controls": controls}
    assert (chat.input_value("#prompt"), chat.input_value("#strength")) == ("A key", "7")


@pytest.mark.slow
def test_an_action_that_discards_can_be_undone(chat):
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    set_json(chat, messages=turns, controls=[{"type": "ban", "phrases": ["lake"]}])
    before = read_request(chat)
    for button in ("#new-chat", "#remove", "#reset"):
        chat.click(button)
        assert read_request(chat) != before
        chat.click("#undo")
        assert read_request(chat) == before and chat.input_value("#words") == "lake"


@pytest.mark.parametrize(("label", "sign"), [("negative", -1), ("positive", 1)])
@pytest.mark.slow
def test_the_sentiments_label_is_what_is_sent(page, label, sign):
    page.select_option("#method", "sentiment"), page.select_option("#target", label=label)
    for typed, size in (("-2", 2), ("0", 0), ("3", 3)):
        page.fill("#strength", typed)
        with page.expect_request(lambda call: "steer" in (call.post_data or "")) as sent:
            generate(page)
        assert sent.value.post_data_json["controls"][0]["strength"] == sign * size
        assert (page.text_content("#target option:checked"), page.input_value("#strength")) == (label, str(size))


@pytest.mark.parametrize("steering", [{"logit_bias": {"9": 50}}, {"response_format": {"type": "json_object"}}])
def test_openais_fields_do_not_steer_the_unsteered_pane(page, offline, steering):
    set_json(page, controls=[], **steering)
    plain, steered, _ = generate(page)
    assert plain == offline.generate("The lake", seed=3, max_tokens=8)[0].text != steered


@pytest.mark.slow
def test_the_python_runs_whatever_clients_call_the_model(page, offline):
    set_json(page, logit_bias={"9": 3}, echo=True, user="me", model="tiny", n=2, seed=2**64 - 1, stop=["e"])
    exec(page.input_value("#python"), scope := {})
    controls = [NIWF(), LogitBias({9: 3})]
    expected = offline.generate("The lake", controls=controls, n=2, seed=2**64 - 1, max_tokens=8, stop="e")
    assert "stop" in {sample.finish_reason for sample in expected}
    assert [sample.text for sample in scope["samples"]] == [sample.text for sample in expected] == generate(page)[2:4]


@pytest.mark.parametrize("is_chat", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fields", [{"n": 3}, {"num_beams": 2}, {"num_beams": 3, "n": 2}])
@pytest.mark.slow
def test_every_sample_and_beam_is_shown(chat, offline, is_chat, fields):
    chat.set_checked("#chat", is_chat), set_json(chat, **fields)
    sent = Request.from_dict(read_request(chat))
    assert generate(chat) == [*(sample.text for sample in offline.generate([without_controls(sent), sent])), ""]
    assert chat.get_by_role("button", name="Answer this reply").count() == 2 * sent.n * is_chat


def test_an_echo_shows_the_prompt_once(page, offline):
    set_json(page, echo=True), generate(page)
    [expected] = offline.generate("The lake", controls=[NIWF()], seed=3, max_tokens=8)
    assert page.locator("section p").last.text_content() == "The lake" + expected.text


def test_a_seed_keeps_all_its_digits(page, offline):
    seed = 12345678901234567891
    page.fill("#seed", str(seed)), page.fill("#prompt", "A key")
    assert generate(page)[1] == offline.generate("A key", controls=[NIWF()], seed=seed, max_tokens=8)[0].text
    assert read_request(page)["seed"] == seed and page.input_value("#seed") == str(seed)
    assert all(str(seed) in page.input_value(box) for box in ("#python", "#curl", "#batch"))


@pytest.mark.slow
def test_an_error_in_the_json_is_shown_beside_the_box_on_a_phone(visit):
    page = visit(width=360)
    generate(page), page.click("#request summary"), page.fill("#json", "{")
    assert in_view(page, "#json-error") and in_view(page, "#json")
    page.click("#request summary"), generate(page)
    assert in_view(page, "#json-error") and "not JSON" in page.text_content("#json-error")


def test_a_rejected_request_leaves_the_last_texts(chat):
    *before, _ = generate(chat)
    for invalid in ({"controls": [{"type": "niwf", "corpus": "absent"}]}, {"max_tokens": 5000}):
        set_json(chat, **invalid)
        *after, error = generate(chat)
        assert error and after == before
    click_button(chat, "Answer this reply")
    assert message_contents(chat) == ["The lake", before[1], ""]


def test_a_run_that_failed_offers_no_empty_reply(chat):
    set_json(chat, controls=[{"type": "no_score"}])
    *outputs, error = generate(chat)
    assert "no token can be drawn" in error and outputs[1] == ""
    assert not chat.get_by_role("region", name="Steered", exact=True).get_by_role("button").count()


def test_the_forms_defaults_match_the_controls(page):
    checked = set()
    for method in select_each_method(page):
        sent = Request.from_dict(read_request(page))
        assert sent.top_k == effective_top_k(replace(sent, top_k=None)), method
        for box in page.locator("#controls input[type=number]").all():
            name = {"step": "step_size"}.get(box_id := box.get_attribute("id"), box_id)
            if not box.input_value():
                assert float(box.get_attribute("placeholder")) == getattr(sent.controls[0], name), method
                checked.add(name)
    assert checked >= {"strength", "step_size", "share"}


@pytest.mark.slow
def test_a_downloaded_preset_is_served_with_the_same_text_and_can_be_chosen(visit, chat, offline, tmp_path):
    chat.fill("#system", PROMPT), chat.select_option("#method", "steer"), chat.fill("#temperature", "0.6")
    set_json(chat, logit_bias={"9": 3}, user="me", model="tiny", top_k=7)
    _, steered, _ = generate(chat)
    chat.click("#export summary"), chat.fill("#preset-name", "shop")
    with chat.expect_download() as download:
        chat.click("#download")
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    assert path.name == "shop.json" and "seed" not in json.loads(path.read_text())

    with run_server(presets={"shop": path}) as target:
        turns = [{"role": "user", "content": "The lake"}]
        reply = target.client.chat.completions.create(model="shop", messages=turns, seed=3)
        assert reply.choices[0].message.content == steered
        page = visit(target, key=None)
        page.select_option("#served", "shop")
        page.fill("#prompt", "The lake"), page.fill("#seed", "3"), page.fill("#tokens", "8")
        assert generate(page) == [offline.generate(messages=turns, seed=3, max_tokens=8, top_k=0)[0].text, steered, ""]
        assert page.input_value("#python") == page.input_value("#preset") and "Only the" in page.input_value("#batch")
        page.select_option("#served", "")
        assert read_request(page)["top_k"] == 50 and "model" not in read_request(page)


@pytest.mark.slow
@pytest.mark.parametrize("num_beams", [1, 2])
def test_reasoning_and_calls_are_shown_apart_from_the_answer_as_text(visit, num_beams):
    call = '<tool_call>\n{"name": "order", "arguments": {"id": 7}}\n</tool_call>'
    engine = scripted_engine("hermes", lambda prompt: f"<think>{MARKUP}</think>The lake" + call * ("tools:" in prompt))
    with run_server(engine) as target:
        page = visit(target, key=None)
        expect(page.locator("#model")).to_have_text("tiny")
        page.click("#request summary")
        tools = [{"type": "function", "function": {"name": "order"}}] * (num_beams == 1)
        set_json(page, max_tokens=200, num_beams=num_beams, tools=tools, controls=[])
        assert generate(page) == ["The lake", "The lake", ""]
        assert page.locator(".reasoning div").all_inner_texts() == [MARKUP] * 2 and not page.locator("img, b").count()
        assert page.locator(".calls div").all_inner_texts() == ['Calls order({"id": 7})'] * 2 * len(tools)
