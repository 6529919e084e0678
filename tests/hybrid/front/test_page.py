"""The page and /docs, in a real browser."""

import json
import shutil
import signal
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.conversations import QWEN
from tests.support.families import THOUGHT
from tests.support.hub import hub_with
from tests.support.serving import cache_without_models, serve

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)>"
SUM = "1. x**2 + y**2\n2. **done**"
KEY = "sésame"
ENDLESS = r'root ::= [a-z] "\n" root'
CODE = f"Call `add`, **twice**:\n```py\nif a < b:\n    {MARKUP}\n```\nDone."


@pytest.fixture(scope="module")
def server(shaped, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    QWEN.write(folder / "chat.gguf", {"": "Hello there.", "CODE": CODE, "SUM": SUM, "MUTE": ""})
    tables = {
        "chat": 'model = "chat.gguf"\nctx = 1024',
        json.dumps(
            MARKUP
        ): f'model = "{shaped("tiny-moe")}"\nstrategy = "overlay"\ncpu-domains = 2\nsplit = [1, 1]',
        "copies": f'model = "{shaped("tiny")}"\nreplicas = 2\ncpu-domains = 2\nctx = 16384',
    }
    text = "".join(f"[models.{name}]\n{table}\n" for name, table in tables.items())
    (folder / "hybrid.toml").write_text(f'ctx = 256\nspeculate = "off"\n{text}')
    with serve("--config", folder / "hybrid.toml", env={"HYBRID_API_KEY": KEY}) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def locked(browser, server):
    with browser.new_context(viewport={"width": 1200, "height": 500}) as context:
        page, fetched, errors = context.new_page(), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        yield page
        assert not errors and not page.locator("main img").count()
        assert all(url.startswith((server.url, "data:")) for url in fetched)


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(locked):
    unlock(locked, KEY)
    expect(locked.get_by_label("Message")).to_be_focused()
    return locked


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def without_end(page):
    def change(route):
        route.continue_(post_data=route.request.post_data_json | {"grammar": ENDLESS})

    page.route("**/v1/chat/*", change)


def test_the_key(locked):
    expect(locked.get_by_label("API key")).to_be_focused()
    expect(locked.locator("#refusal")).to_be_hidden()
    unlock(locked, "wrong")
    expect(locked.locator("#refusal")).to_contain_text("does not accept")
    unlock(locked, KEY)
    locked.reload()
    expect(locked.locator("#health")).to_have_text("ok")
    locked.get_by_role("button", name="Forget key").click()
    expect(locked.locator("#health")).to_have_text("locked")


def test_code_reasoning_and_a_failed_send(page):
    page.keyboard.type("Some")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("CODE")
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_contain_text("tokens/s")
    assert page.locator(".user").text_content() == "Some\nCODE"
    assert page.locator(".assistant code").all_text_contents() == ["add", f"if a < b:\n    {MARKUP}\n"]
    assert "`" not in page.locator(".assistant").text_content()
    expect(page.locator(".reasoning")).to_contain_text(THOUGHT)
    say(page, too_long := "word " * 400)
    expect(page.locator("#problem")).to_contain_text("Shorten the message")
    expect(page.get_by_label("Message")).to_have_value(too_long)
    say(page, "word " * 185)
    expect(page.locator("#problem")).to_contain_text("Start a new chat")
    page.get_by_role("button", name="New chat").click()
    say(page, "Hello")
    expect(page.locator(".assistant")).to_have_text("Hello there.")  # so the cue is no longer sent


def test_a_double_click_markdown_a_copy_and_a_reload(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_label("Message").fill("SUM")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".note")).to_contain_text("tokens/s")
    page.get_by_label("Message").fill("Unsent")
    page.get_by_role("link", name="API").click()
    page.go_back()
    page.reload()
    expect(page.locator(".assistant li")).to_have_text(["x**2 + y**2", "done"])
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == SUM
    page.get_by_role("button", name="New chat").click()
    say(page, "MUTE")
    expect(page.locator(".note")).to_contain_text("without an answer")


def test_the_panel_is_the_terminals_and_keeps_a_selection(page, server):
    expect(page.locator("#placement-title")).to_have_text("Placement of chat")
    line = page.locator(".copy > p").first
    assert f"Plan    {line.text_content().partition(':')[0]}\n" in server.log
    line.select_text()
    selected = page.evaluate("getSelection().toString()")
    for _ in range(2):
        with page.expect_response("**/plan?*"):
            pass
    assert page.evaluate("getSelection().toString()") == selected != ""


def test_a_model_is_compared_and_pulled_into_an_empty_server(browser, tmp_path):
    file = QWEN.write(tmp_path / "m.gguf", {"": "I was pulled."})
    with ExitStack() as stack:
        hub, context = map(
            stack.enter_context,
            (hub_with({"m-F16.gguf": file, "m-Q8_0.gguf": b"<html>"}), browser.new_context()),
        )
        with serve(
            "--ctx", 512, env={"HF_ENDPOINT": hub.url, "HYBRID_CACHE": cache_without_models(tmp_path)}
        ) as empty:
            (page := context.new_page()).goto(empty.url)
            page.get_by_role("button", name="Compare").click()
            expect(page.locator("#offers")).to_contain_text("SmolLM3")
            page.get_by_label("Repository").fill("acme/tiny")
            page.keyboard.press("Enter")
            expect(page.locator("#offers tr")).to_contain_text(
                ["Quantisation", "a web page", "best that fits"]
            )
            page.get_by_role("button", name="Pull acme/tiny:F16").click()
            expect(page.locator("#pull-state")).to_have_text("m-F16 is served.")
            say(page, "Who?")
            expect(page.locator(".assistant")).to_have_text("I was pulled.")
            examples = empty.call("/openapi.json")[1]["paths"]["/v1/messages"]["post"]["requestBody"]
            assert examples["content"]["application/json"]["example"]["model"] == "m-F16"


def test_an_overlay_and_an_answer_that_is_cut_off(page):
    without_end(page)
    page.get_by_label("Model", exact=True).select_option(MARKUP)
    expect(page.locator(".bar .experts")).to_have_count(2)
    expect(page.locator("#models")).to_contain_text(f"{MARKUP} loaded")
    expect(page.locator(".device").first).to_contain_text("held now")
    say(page, "Go")
    expect(page.locator(".note")).to_contain_text("Cut off: the context is full")
    top, below = page.locator("#turns").evaluate(
        "e => [e.scrollTop, e.scrollHeight - e.scrollTop - e.clientHeight]"
    )
    assert top > 0 and below < 2
    expect(page.locator("#rates tr").last).not_to_contain_text("\N{EN DASH}")


def test_replicas_and_stopping(page):
    without_end(page)
    page.get_by_label("Model", exact=True).select_option("copies")
    expect(page.locator(".copy")).to_have_count(2)
    say(page, "Go")
    expect(page.locator(".assistant br").first).to_be_attached()
    page.locator(".assistant p").evaluate(
        "p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 1)"
    )
    expect(page.locator(".assistant br").nth(page.locator(".assistant br").count())).to_be_attached()
    assert len(page.evaluate("getSelection().toString()")) == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator("#load")).to_contain_text("Running: 0")


def test_a_lost_worker_and_a_frozen_server(page, server):
    next(each for each in server.children if "chat" in each.cmdline()).kill()
    expect(page.locator("#events")).to_contain_text("SIGKILL")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#health")).to_have_text("not answering")
        expect(page.locator("#copies")).not_to_contain_text("serving")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#health")).to_have_text("ok")


def test_the_docs_need_no_internet_and_take_the_key(locked):
    locked.get_by_role("link", name="API").click()
    expect(locked.get_by_text("/v1/chat/completions", exact=True)).to_be_visible()
    locked.get_by_role("button", name="Authorize").first.click()
    expect(locked.get_by_role("heading", name="bearer")).to_be_visible()


def test_one_model_and_a_server_that_has_ended(browser, shaped):
    with browser.new_context() as context:
        page = context.new_page()
        with serve(shaped("tiny"), "--ctx", 256, "--alias", MARKUP) as lone:
            page.goto(lone.url)
            expect(page.locator("h1")).to_have_text(MARKUP)
            expect(page.get_by_label("Model", exact=True)).to_be_hidden()
        say(page, "Anyone there?")
        expect(page.locator("#problem")).to_contain_text("Not sent")
        expect(page.get_by_label("Message")).to_have_value("Anyone there?")
        expect(page.locator("#health")).to_have_text("not answering")


def test_a_prompt_that_is_being_read(server, page):
    status = server.call("/status", headers={"Authorization": f"Bearer {KEY}".encode()})[1]
    for model in status["models"]:
        model["prefills"] = [{"read_tokens": 300, "prompt_tokens": 900}]
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.get_by_label("Reading a prompt: 300 of 900 tokens")).to_have_js_property("position", 1 / 3)
    page.unroute_all(behavior="wait")
    expect(page.locator("#prefills progress")).to_have_count(0)
