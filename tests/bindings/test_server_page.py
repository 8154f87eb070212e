"""The page, in a real browser."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

import tiny
from served import served, stocked_engine
from tiltlm import PPMI, StepControl, register_control

MARKUP = '<img src=x onerror="window.ran=1"><b>é</b>'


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
def page(browser):
    with served(host=FastAPI(), api_key="key") as server, browser.new_context() as context:
        page, faults, asked = context.new_page(), [], []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: asked.append(request.url))
        expect.set_options(timeout=60_000)
        page.goto(f"http://127.0.0.1:{server.port}/llm")
        page.get_by_label("API key").fill("key")
        page.get_by_label("Prompt", exact=False).first.focus()
        expect(page.locator("#model")).to_have_text("tiny")
        page.server = server
        yield page
        assert not faults and all(url.startswith(server.url) for url in asked)


def generate(page):
    page.click("#run")
    expect(page.locator("#run")).to_be_enabled()
    return [page.locator(name).text_content() for name in ("#plain", "#steered", "#error")]


def use_json(page, text):
    page.click("summary")
    page.fill("#json", text)


def test_both_sides_are_the_engines_text_with_the_lifted_words_marked(page):
    page.select_option("#method", "ppmi")
    for field, value in {"#prompt": "The lake", "#words": "database", "#strength": "9", "#seed": "3"}.items():
        page.fill(field, value)
    engine, control = stocked_engine(), PPMI("notes", "database", strength=9)
    plain, steered = (engine.generate("The lake", controls=x, seed=3, max_tokens=48)[0] for x in ([], [control]))
    assert generate(page) == [plain.text, steered.text, ""]
    marked = page.locator("#steered mark").all_text_contents()
    assert marked and all(any(word in x for word in ("tables", "index", "query", "a")) for x in marked)
    assert not page.locator("#plain mark").count()


def test_every_method_runs_in_chat(page):
    page.check("#chat")
    page.fill("#tokens", "6")
    page.fill("#seed", "1")
    for method in page.locator("#method option").evaluate_all("options => options.map(option => option.value)"):
        page.select_option("#method", method)
        if method in ("ppmi", "bag"):
            page.fill("#words", "cipher, key")
        plain, steered, error = generate(page)
        assert plain and steered and not error, method


def test_output_prompts_and_errors_stay_text(page):
    page.fill("#prompt", MARKUP)
    use_json(page, '[{"type": "markup"}]')
    assert generate(page)[1] == MARKUP
    page.fill("#json", '[{"type": "<b>"}]')
    assert "'<b>'" in generate(page)[2]
    assert not page.locator("img, b").count() and page.evaluate("window.ran") is None


def test_text_streams_and_stop_frees_the_request(page):
    page.fill("#tokens", "1000")
    use_json(page, '[{"type": "held_step"}, {"type": "logit_bias", "bias": {"0": -99}}]')
    page.click("#run")
    expect(page.locator("#steered")).not_to_be_empty()
    page.click("#stop")
    page.server.wait_until_idle()
    assert len(page.locator("#steered").text_content()) < 1000 and not page.locator("#error").text_content()
