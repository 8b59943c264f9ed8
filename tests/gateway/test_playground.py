"""The playground in headless Chromium, in front of real models and of ones that a test scripts."""

import copy
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from gateway.http import json_route
from schemas.errors import BackendError
from tests.support.browser import PLAIN_HOST, chromium, visiting
from tests.support.models import MINILM, SMOLLM
from tests.support.puppet import Puppet
from tests.support.scripted import ScriptedBackend, language_model
from tests.support.servers import serving, user
from tests.support.upstreams import gateway

KEY = "the-secret-key"
TABS = ["chat", "choice", "json", "decide", "rerank"]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
AWKWARD = "It's \"$HOME\" `id` $(id) !! \\n \\ ''' {x} %s é 🙂 \u2028 true null"


@pytest.fixture(scope="module")
def real(loader):
    settings = {"api_key": [KEY], "max_model_len": 512, "readout": "likelihood"}
    with gateway(loader, SMOLLM, MINILM, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def backend():
    return ScriptedBackend()


@pytest.fixture(scope="module")
def thinker(loader, tokenizer):
    return Puppet(loader, tokenizer, "qwen3")


@pytest.fixture(scope="module")
def scripted(tokenizer, backend, thinker):
    models = {"scripted": language_model(tokenizer, backend), "thinker": thinker.model}
    with serving(models) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    with ExitStack() as pages:

        def open_tab(server, tab="chat", *, key=KEY, host="127.0.0.1", **options):
            url = server.url.replace("127.0.0.1", host)
            page = pages.enter_context(visiting(browser, url, f"#{tab}", **options))
            playground = Playground(page)
            if key:
                playground.give_key(key)
                expect(playground.field("Model")).not_to_be_empty()
            return playground

        yield open_tab


@pytest.fixture
def script(backend, tokenizer):
    """Takes texts, errors and gates. No gate stays shut after the test."""

    def play(*steps):
        parts = (tokenizer.encode(step) if isinstance(step, str) else [step] for step in steps)
        backend.script = [item for part in parts for item in part]

    yield play
    for item in backend.script:
        if isinstance(item, threading.Event):
            item.set()


class Playground:
    def __init__(self, page):
        self.page = page
        self.panel = page.get_by_role("tabpanel")
        self.output = self.panel.locator(".output")
        self.error = self.panel.locator("[role=alert]")
        self.summary = self.panel.locator("[role=status]")
        self.code = page.locator("#code pre")

    def field(self, label):
        return self.panel.get_by_label(re.compile(rf"^\s*{label}\b")).filter(visible=True)

    def give_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def start(self):
        """The body that the page sends."""
        with self.page.expect_request(lambda request: request.method == "POST") as sent:
            self.press("Run")
        return sent.value.post_data_json

    def wait(self):
        expect(self.output).to_have_attribute("aria-busy", "false")

    def run(self):
        body = self.start()
        self.wait()
        expect(self.error).to_be_empty()
        return body

    def bars(self):
        """Each label's figure, which must be what its bar shows."""
        figures = {}
        for row in self.output.locator(".bars li").all():
            text = row.locator(".value").inner_text()
            value = float(text.rstrip("%")) / (100 if "%" in text else 1)
            fill, track = (
                row.locator(each).bounding_box()["width"] for each in (".fill", ".track")
            )
            assert fill / track == pytest.approx(value, abs=0.005)
            figures[row.locator(".label").inner_text()] = value
        return figures


def ask(server, path, body):
    response = server.http.post(path, json=body, headers={"Authorization": f"Bearer {KEY}"})
    return response.json()


def test_a_reply_shows_as_it_streams_and_the_next_turn_has_it(visit, scripted, script):
    script("Hello", gate := threading.Event(), " there 🙂")
    chat = visit(scripted)
    chat.field("System prompt").fill("Be brief.")
    chat.field("Message").fill("Hi")
    chat.start()
    expect(chat.output.locator(".answer")).to_have_text("Hello")
    gate.set()
    expect(chat.summary).to_contain_text("Cut short by the token limit")
    expect(chat.output.locator(".answer")).to_have_text("Hello there 🙂")

    chat.field("Message").fill("More")
    system = {"role": "system", "content": "Be brief."}
    reply = {"role": "assistant", "content": "Hello there 🙂"}
    assert chat.run()["messages"] == [system, *user("Hi"), reply, *user("More")]
    chat.press("New chat")
    expect(chat.output).to_be_empty()
    expect(chat.code).not_to_contain_text("More")
    chat.field("Message").fill("Anew")
    assert chat.run()["messages"] == [system, *user("Anew")]


def test_stop_ends_the_request_and_keeps_what_came(visit, scripted, script):
    script("Hello", threading.Event(), " there")
    chat = visit(scripted)
    chat.start()
    expect(chat.output.locator(".answer")).to_have_text("Hello")
    with chat.page.expect_event("requestfailed"):
        chat.press("Stop")
    expect(chat.summary).to_have_text("Stopped")
    expect(chat.panel.get_by_role("button", name="Run")).to_be_focused()
    chat.field("Message").fill("Go on")
    assert chat.start()["messages"][1] == {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize("tab", ["chat", "choice"])
def test_the_slider_caps_the_thought_which_stands_apart(visit, scripted, thinker, tab):
    thinker.rehearse("<think>\none" + " two" * 200, "Negative", reasoning_budget=16)
    playground = visit(scripted, tab)
    playground.field("Model").select_option("thinker")
    playground.field("Message" if tab == "chat" else "Prompt").fill("Hi")
    slider = playground.field("Reasoning budget")
    slider.press("Home")
    slider.press("ArrowRight")
    expect(slider).to_have_attribute("aria-valuetext", "16 tokens")
    assert playground.run()["reasoning_budget"] == 16
    expect(playground.output.locator(".thought p")).to_be_visible()
    expect(playground.output.locator(".thought p")).to_have_text("one" + " two" * 17)
    expect(playground.output.locator(".answer")).to_have_text("Negative")
    expect(playground.summary).to_contain_text("18 of them thought")


def test_a_choice_has_the_servers_probabilities_as_bars(visit, real):
    choice = visit(real, "choice")
    (expected,) = ask(real, "/v1/chat/completions", choice.run())["choices"]
    scored = {each["choice"]: each["probability"] for each in expected["choice_logprobs"]}
    assert [*scored] == ["Positive", "Negative", "Mixed"]
    assert choice.bars() == pytest.approx(scored, abs=0.02)
    expect(choice.output.locator(".answer")).to_have_text(expected["message"]["content"])
    expect(choice.output.locator(".thought")).to_be_hidden()


def test_a_schema_is_enforced_to_the_last_digit_or_refused(visit, real):
    playground = visit(real, "json")
    playground.run()
    assert [*json.loads(playground.output.inner_text())] == ["name", "age", "city", "languages"]
    schema = playground.field("JSON Schema")
    schema.fill(f'{{"const": {2**53 + 1}}}')
    playground.run()
    expect(playground.output.locator(".answer")).to_have_text(str(2**53 + 1))
    for text, reason in [("{", "isn't valid JSON"), ('{"$ref": "#/nowhere"}', "nowhere")]:
        schema.fill(text)
        playground.press("Run")
        expect(playground.error).to_contain_text(reason)
        expect(playground.output).to_have_text("", use_inner_text=True)


def test_each_type_of_question_gets_its_bars(visit, real):
    decide = visit(real, "decide")
    decide.press("Add a question")
    decide.page.keyboard.type("How bad is it?")
    decide.field("Type").last.select_option("score")
    decide.field("Levels").fill("Nothing is lost\n\nMoney is lost\n")
    team, refund, harm = ask(real, "/v1/decisions", decide.run())["answers"]
    assert team["choice"] == "billing"
    expected = {
        **{each["value"]: each["probability"] for each in team["probabilities"]},
        **{"Yes": refund["probability"], "No": 1 - refund["probability"]},
        **{"0: Nothing is lost": 1 - harm["score"], "1: Money is lost": harm["score"]},
    }
    assert decide.bars() == pytest.approx(expected, abs=0.02)
    decide.press("Remove this question")
    expect(decide.code).not_to_contain_text("How bad")
    assert len(decide.run()["questions"]) == 2


def test_documents_come_best_first_with_their_scores(visit, real):
    rerank = visit(real, "rerank")
    body = rerank.run()
    results = ask(real, "/v1/rerank", body)["results"]
    expected = {body["documents"][each["index"]]: each["relevance_score"] for each in results}
    shown = rerank.bars()
    assert [*shown] == [*expected] != body["documents"]
    assert shown == pytest.approx(expected, abs=0.01)


def test_a_tab_offers_the_models_that_fit_it(visit, real, scripted):
    def offered(playground, tab):
        return playground.page.locator(f"#{tab} [name=model] option").all_text_contents()

    playground = visit(real)
    deciders = ["The server's default", SMOLLM, MINILM]
    assert [offered(playground, tab) for tab in TABS] == [*[[SMOLLM]] * 3, deciders, [MINILM]]
    playground = visit(scripted, "rerank")
    assert offered(playground, "rerank") == ["None on this server"]
    playground.start()
    expect(playground.error).to_contain_text("This server has no reranker")


def test_the_key_is_asked_for_and_stored_nowhere(visit, real):
    rerank = visit(real, "rerank", key=None)
    banner = rerank.page.locator("#server-error")
    expect(banner).to_contain_text("needs an API key")
    for key, reason in [("wrong", "doesn't know this API key"), ("клю", "only ASCII")]:
        rerank.give_key(key)
        expect(banner).to_contain_text(reason)
    rerank.give_key(f" {KEY} ")
    expect(banner).to_be_empty()
    assert rerank.run()["model"] == MINILM
    assert KEY not in rerank.page.url + rerank.page.content()
    assert (
        rerank.page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"
    )


def test_a_turn_that_fails_in_mid_stream_can_be_sent_again(visit, scripted, script):
    script("Hello", BackendError("The model fell over."))
    chat = visit(scripted)
    first = chat.start()
    expect(chat.error).to_have_text("The model fell over.")
    expect(chat.output.locator(".answer")).to_have_text("Hello")
    script("Better")
    assert chat.run() == first
    expect(chat.output.locator(".answer")).to_have_text(["Better"])


def test_a_refusal_is_shown_in_the_servers_words(visit, scripted):
    chat = visit(scripted)
    chat.field("Max tokens").fill("9999")
    chat.start()
    expect(chat.error).to_contain_text(re.compile("maximum context length is 256.*HTTP 400"))


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (200, 'data: {"choices": [{"delta": {"content": "Hel"}}]}\n\n', "broke off"),
        (502, "<h1>nginx</h1>", "Bad Gateway (HTTP 502)"),
    ],
)
def test_what_a_proxy_leaves_of_a_reply_is_an_error(visit, scripted, status, body, reason):
    chat = visit(scripted)
    chat.page.route("**/chat/completions", lambda route: route.fulfill(status=status, body=body))
    chat.start()
    expect(chat.error).to_contain_text(reason)


def test_a_server_that_is_down_is_said_to_be(visit, tokenizer):
    with serving({"m": language_model(tokenizer)}) as server:
        chat = visit(server)
    chat.start()
    expect(chat.error).to_contain_text("can't be reached")
    expect(chat.field("Message")).not_to_have_value("")


def test_markup_stays_text(visit, scripted, real, thinker, script):
    script(MARKUP, BackendError(MARKUP))
    chat = visit(scripted)
    chat.field("Message").fill(MARKUP)
    chat.start()
    expect(chat.error).to_have_text(MARKUP)
    expect(chat.output.locator(".user, .answer")).to_have_text([MARKUP] * 2)
    expect(chat.page.locator("main img, main b")).to_have_count(0)

    thinker.rehearse(f"<think>\n{MARKUP}</think>", "Yes")
    chat.field("Model").select_option("thinker")
    chat.field("Message").fill("Hi")
    chat.run()
    expect(chat.output.locator(".thought p")).to_have_text(MARKUP)

    rerank = visit(real, "rerank")
    rerank.field("Documents").fill(MARKUP)
    rerank.run()
    assert [*rerank.bars()] == [MARKUP]


@pytest.mark.parametrize(
    ("tab", "label"),
    [*zip(TABS, ["Message", "Prompt", "Prompt", "State", "Documents"], strict=True)],
)
def test_the_copied_programs_send_the_same_request(visit, real, monkeypatch, tab, label):
    received, read_json = [], json_route.read_json

    async def read_noting(request):
        body = await read_json(request)
        received.append((request.url.path, copy.deepcopy(body)))
        return body

    monkeypatch.setattr(json_route, "read_json", read_noting)
    playground = visit(real, tab, permissions=["clipboard-read", "clipboard-write"])
    playground.field(label).fill(f"{AWKWARD}\n\tsecond line")
    if tab in ("chat", "json"):
        playground.field("Max tokens").fill("2")
        playground.field("Reasoning budget").press("Home")
    if tab == "json":
        playground.field("JSON Schema").fill('{"enum": [true, null, -1.5e-7, {}, [], "true"]}')
    sent = playground.run()
    assert json.dumps(AWKWARD)[1:-1] in json.dumps(sent)
    environment = os.environ | {"LOGITGATE_API_KEY": KEY}
    for language, runner in [("curl", "sh"), ("Python", sys.executable)]:
        playground.page.get_by_role("radio", name=language).check()
        playground.press("Copy")
        expect(playground.page.locator("#code [role=status]")).to_have_text("Copied")
        program = playground.page.evaluate("navigator.clipboard.readText()")
        assert KEY not in program
        printed = subprocess.check_output([runner, "-c", program], env=environment, text=True)
        assert printed
        assert '"error"' not in printed
    assert received == [(received[0][0], sent)] * 3


def test_copying_works_where_there_is_no_clipboard_api(visit, real):
    rerank = visit(real, "rerank", host=PLAIN_HOST)
    assert rerank.page.evaluate("navigator.clipboard") is None
    program = rerank.code.text_content()
    rerank.press("Copy")
    expect(rerank.page.locator("#code [role=status]")).to_have_text("Copied")
    rerank.field("Documents").clear()
    rerank.page.keyboard.press("ControlOrMeta+V")
    expect(rerank.field("Documents")).to_have_value(program)


def test_the_keyboard_alone_is_enough(visit, real):
    playground = visit(real, key=None)
    page, keyboard = playground.page, playground.page.keyboard

    def tab_to(target):
        for _ in range(20):
            keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(page.get_by_label("API key"))
    keyboard.type(f"{KEY}\n")
    expect(playground.field("Model")).to_have_value(SMOLLM)
    tab_to(playground.field("Max tokens"))
    keyboard.type("2")
    tab_to(playground.field("Message"))
    for key in ("ControlOrMeta+A", "a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    expect(playground.summary).to_contain_text("2 out")
    assert playground.output.locator(".user").text_content() == "a\nb"

    tab_to(page.get_by_role("radio", name="curl"))
    keyboard.press("ArrowRight")
    expect(playground.code).to_contain_text("from openai import OpenAI")
    tab_to(page.get_by_role("tab", name="Chat"))
    keyboard.press("ArrowLeft")
    expect(page.get_by_role("tab", selected=True)).to_have_text("Rerank")
    tab_to(playground.field("Documents"))
    keyboard.press("Control+Enter")
    expect(playground.output.get_by_role("listitem")).to_have_count(4)


def test_nothing_scrolls_sideways_on_a_phone(visit, real):
    playground = visit(real, viewport={"width": 320, "height": 640}, color_scheme="dark")
    playground.field("Max tokens").fill("2")
    playground.field("Message").fill("unbroken" * 20)
    for tab in playground.page.get_by_role("tab").all():
        tab.click()
        playground.run()
        expect(playground.output).to_be_in_viewport()
        assert playground.page.evaluate("document.documentElement.scrollWidth") == 320


def test_it_works_behind_a_path_prefix(visit, real):
    rerank = visit(real, "rerank", prefix="/behind/a/proxy")
    rerank.run()
    assert len(rerank.bars()) == 4
    expect(rerank.code).to_contain_text(f"{real.url}/behind/a/proxy/v1/rerank")
