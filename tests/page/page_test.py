"""The built-in page in a real browser. Screenshots go to the tests' temporary folders."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.page.browser import Tab, start_browser
from tests.support.clients import post
from tests.support.commands import DUMMY_FLAGS, output_of
from tests.support.server import Server, serve, start, wait_until, write_dummy_model

MARKUP = '</option><img src="x" onerror="window.hacked=1"><b>&amp;'
TEMPLATE = ("--chat-template", "{% for m in messages %}{{ m.content }}{% endfor %}")
ANSWER, FOOTNOTE = ".assistant .content", ".assistant .footnote"
# Makes the page's next chat read what the test gives to `feed`, and keeps its request in `sent`.
STAND_IN = """{
  const real = fetch;
  window.fetch = async (path, options) => {
    if (!path.includes("chat")) return real(path, options);
    window.sent = JSON.parse(options.body);
    return new Response(new ReadableStream({ start: (controller) => window.feed = controller }));
  };
}"""


@pytest.fixture(scope="module")
def browser() -> Iterator[Tab]:
    with start_browser() as tab:
        yield tab


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """Its name and all of its tokens are markup."""
    folder = tmp_path_factory.mktemp("markup")
    model = write_dummy_model(folder, vocab_size=64, max_position_embeddings=1 << 17)
    vocabulary = {f"{MARKUP}{index} ": index for index in range(64)}
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": f"{MARKUP}0 "}
    (model / "tokenizer.json").write_text(json.dumps({"model": bpe, "decoder": {"type": "Fuse"}}))
    flags = ("--load-format", "dummy", "--threads", 1, "--kv-cache-tokens", 1 << 17)
    with serve(model, *flags, *TEMPLATE, "--workers", 2, "--served-model-name", MARKUP) as server:
        yield server


@pytest.fixture
def tab(browser: Tab, server: Server) -> Iterator[Tab]:
    """Whatever a test shows on the page, it stays text, and nothing else is loaded."""
    load(browser, server)
    yield browser
    assert browser.run("document.querySelectorAll('b, img:not(h1 img)').length") == 0
    assert browser.run("window.hacked") is None
    assert browser.faults == []
    assert all(url.startswith(server.url + "/") for url in browser.requests)


def load(tab: Tab, server: Server, **screen: Any) -> None:
    tab.open(server.url, **screen)
    tab.wait_for("model.value && workers.children.length")


def set_fields(tab: Tab, **values: object) -> None:
    for name, value in values.items():
        tab.run(f"document.getElementById('{name.replace('_', '-')}').value = {json.dumps(value)}")


def ask_stand_in(tab: Tab, question: str) -> Any:
    tab.run("window.sent = null")
    tab.enter("#prompt", question)
    tab.wait_for("sent")
    return tab.run("sent")


def feed(tab: Tab, *events: object) -> None:
    """A byte at a time, so that lines and characters arrive in pieces."""
    lines = [e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in events]
    data = list("".join(f"data: {line}\n\n" for line in lines).encode())
    tab.run(f"{data}.forEach((byte) => feed.enqueue(Uint8Array.of(byte)))")


def delta(**fields: str) -> object:
    return {"choices": [{"delta": fields}]}


def finish(tab: Tab) -> None:
    feed(tab, {"choices": [], "usage": {"completion_tokens": 2}}, "[DONE]")
    wait_until(lambda: tab.texts("#send"), "the answer to end")


def test_a_chat_shows_the_models_output_and_name_as_text(tab: Tab, server: Server) -> None:
    set_fields(tab, temperature=0, max_tokens=5)
    tab.enter("#prompt", MARKUP)
    tab.wait_for_text(FOOTNOTE, "cut at the length limit")
    messages = [{"role": "user", "content": MARKUP}]
    reply = post(server, "/v1/chat/completions", messages=messages, temperature=0, max_tokens=5)
    expected = reply["choices"][0]["message"]["content"]
    assert expected.count(MARKUP) == 5
    assert tab.texts(".content") == [MARKUP, expected]
    assert tab.texts(".speaker") == ["You", MARKUP]
    assert tab.texts("#model") == [MARKUP]


def test_an_answer_streams_loads_a_worker_and_stops(tab: Tab, server: Server) -> None:
    tab.enter("#prompt", "Go on")
    tab.wait_for_text(ANSWER, MARKUP)
    tab.wait_for_text(".worker .load", "1 of ")
    tab.click("#stop")
    tab.wait_for_text(FOOTNOTE, "Stopped")
    server.wait_for_metric("baton_request_success_total", 1, finished_reason="abort")


def test_reasoning_is_shown_apart_and_not_sent_back(tab: Tab) -> None:
    tab.run(STAND_IN)
    set_fields(tab, system="Be brief.")
    ask_stand_in(tab, "One")
    assert tab.texts(".reasoning") == []
    feed(tab, delta(reasoning_content=MARKUP), delta(content="é😀"))
    tab.wait_for_text(ANSWER, "😀")
    assert tab.texts(".reasoning div") == [MARKUP]
    assert tab.texts(ANSWER) == ["é😀"]
    finish(tab)

    turns = [(m["role"], m["content"]) for m in ask_stand_in(tab, "Two")["messages"]]
    assert turns == [
        ("system", "Be brief."),
        ("user", "One"),
        ("assistant", "é😀"),
        ("user", "Two"),
    ]
    finish(tab)
    tab.click("#clear")
    assert tab.texts(".message") == []
    assert [m["content"] for m in ask_stand_in(tab, "Three")["messages"]] == ["Be brief.", "Three"]


def test_a_failure_is_shown_and_gives_the_question_back(tab: Tab) -> None:
    set_fields(tab, temperature=-1)
    tab.enter("#prompt", "One")
    tab.wait_for_text(".message .notice", "temperature must be")
    assert tab.run("document.getElementById('prompt').value") == "One"

    tab.run(STAND_IN)
    assert len(ask_stand_in(tab, "Two")["messages"]) == 1
    feed(tab, delta(content="Half"), {"error": {"message": MARKUP}})
    tab.wait_for_text(".message .notice", MARKUP)
    ask_stand_in(tab, "Three")
    tab.run("feed.close()")
    tab.wait_for_text(".message .notice", "the connection was lost")


def test_workers_are_those_of_baton_status(tab: Tab, server: Server) -> None:
    workers = json.loads(output_of("status", "--json", "--target", server.grpc_target))["workers"]
    assert tab.texts(".worker .address") == [worker["address"] for worker in workers]
    assert tab.texts(".worker .model") == [MARKUP, MARKUP]
    assert tab.texts("#cluster-summary") == ["2 workers, 0 requests queued"]

    # No real worker has such names.
    worker = workers[0] | dict.fromkeys(("address", "id", "device"), MARKUP)
    worker |= {"state": "draining", "num_running": 3, "num_waiting": 4, "max_num_seqs": 8}
    worker |= {"block_size": 16, "num_blocks": 100, "num_host_blocks": 50}
    worker |= {"num_used_blocks": 25, "num_cached_blocks": 120}
    status = json.dumps({"workers": [worker], "num_queued_requests": 1, "data": []})
    tab.run(f"window.fetch = async () => Response.json({status}); null")
    tab.wait_for_text("#cluster-summary", "1 worker, 1 request queued")
    assert tab.texts(".worker span") == [
        MARKUP,
        "draining",
        "3 of 8 running, 4 waiting",
        "400 of 1,600 tokens",
        "1,920 of 2,400 tokens",
    ]
    assert tab.texts(".worker .about") == [f"{MARKUP} · prefill and decode · {MARKUP}"]
    meters = "[...document.querySelectorAll('meter')].map((meter) => meter.value / meter.max)"
    assert tab.run(meters) == [0.375, 0.25, 0.8]


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize(("width", "height"), [(1280, 800), (360, 740)])
def test_long_words_fit_the_screen(
    tab: Tab, server: Server, tmp_path: Path, width: int, height: int, scheme: str
) -> None:
    load(tab, server, width=width, height=height, scheme=scheme)
    set_fields(tab, max_tokens=4)
    tab.enter("#prompt", "m" * 200)
    tab.wait_for_text(FOOTNOTE, "4 tokens")
    tab.save_screenshot(tmp_path / "page.png")
    edges = "[...document.querySelectorAll('body *')].map((e) => e.getBoundingClientRect().right)"
    assert max(tab.run(edges)) <= width
    assert tab.run("messages.scrollWidth - messages.clientWidth") == 0
    background = tab.run("getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (scheme == "light")


def test_the_policy_stops_markup_and_other_hosts(browser: Tab, server: Server) -> None:
    load(browser, server)
    with pytest.raises(RuntimeError, match="TrustedHTML"):
        browser.run("document.body.innerHTML = '<b>'")
    with start("router", "--worker", server.grpc_target, "--allowed-origins", "*") as other:
        with pytest.raises(RuntimeError, match="Failed to fetch"):
            browser.run(f"fetch('{other.url}/health')")
        # The same from a document that has no policy.
        browser.open(server.url + "/health")
        assert browser.run(f"fetch('{other.url}/health').then((reply) => reply.text())") == "ok\n"


def test_keys_and_other_origins(browser: Tab, server: Server, dummy_model: Path) -> None:
    flags = ("--api-key", "sk-api", "--admin-key", "sk-admin", "--allowed-origins", server.url)
    with serve(dummy_model, *DUMMY_FLAGS, *TEMPLATE, *flags) as guarded:
        browser.open(guarded.url)
        browser.wait_for_text("#model-notice", "--api-key")
        browser.wait_for_text("#cluster-notice", "--admin-key")
        browser.enter("#api-key", "sk-api")
        browser.wait_for("model.value")
        set_fields(browser, max_tokens=3)
        browser.enter("#prompt", "Hello")
        browser.wait_for_text(FOOTNOTE, "3 tokens")
        browser.enter("#admin-key", "sk-api")
        browser.wait_for_text("#cluster-notice", "the key is not this server's --admin-key")
        assert browser.texts(".worker") == []
        browser.enter("#admin-key", "sk-admin")
        browser.wait_for_text("#cluster-summary", "1 worker")
        assert browser.texts(".notice") == []
        assert browser.run("localStorage.length + sessionStorage.length") == 0

        def call(url: str, key: str) -> Any:
            options = {"method": "POST", "headers": {"Authorization": f"Bearer {key}"}}
            options["body"] = json.dumps({"prompt": "Hi", "max_tokens": 2, "stream": True})
            read = "(reply) => [reply.status, reply.headers.has('X-Request-Id')], () => 'blocked'"
            return browser.run(f"fetch('{url}/v1/completions', {json.dumps(options)}).then({read})")

        browser.open(server.url + "/health")
        assert call(guarded.url, "sk-api") == [200, True]
        assert call(guarded.url, "sk-wrong") == [401, True]
        browser.open(guarded.url + "/health")
        assert call(server.url, "none") == "blocked"
        browser.open(guarded.url)
        browser.enter("#admin-key", "sk-admin")
        browser.wait_for_text("#cluster-summary", "1 worker")
    browser.wait_for_text("#cluster-notice", "the server does not answer")
    assert browser.texts(".worker") == []
