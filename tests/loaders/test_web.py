"""Web servers on loopback that cut, encode, fail, redirect and change their files."""

import gzip
import http.server
import threading
from urllib.parse import urlsplit

import pytest

from databundle.base.errors import InputError, UnavailableError, UnsoundWorkError
from databundle.loaders import load
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

TEXTS = [f"document {number:03}" for number in range(300)]
LINES = "".join(f'"{text}"\n' for text in TEXTS).encode()
HALF = len(LINES) // 2  # It falls at the end of a line.


class Server(http.server.ThreadingHTTPServer):
    body, version, coding, redirect = LINES, "v1", None, None
    sized = ("HEAD", "GET")  # The methods whose answers have a Content-Length.
    ranges = chunked = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.targets = []
        self.statuses = []  # For the next requests.
        self.cuts = []  # How much of the next bodies is sent.
        self.after_get = lambda: None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.targets.append(self.path)
        if server.statuses:
            return self.send_error(server.statuses.pop(0))
        if self.path == "/moved.jsonl":
            return self.answer(302, {"Location": server.redirect, "Content-Length": 0})
        body, status, headers = server.body, 200, {"ETag": server.version, "Content-Encoding": server.coding}
        if server.ranges and "Range" in self.headers:
            first = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
            if first >= len(body):
                return self.answer(416, {"Content-Range": f"bytes */{len(body)}"})
            headers["Content-Range"] = f"bytes {first}-{len(body) - 1}/{len(body)}"
            body, status = body[first:], 206
        if server.chunked:
            headers["Transfer-Encoding"], body = "chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        elif self.command in server.sized:
            headers["Content-Length"] = len(body)
        self.answer(status, headers)
        if self.command == "GET":
            server.after_get()
            self.wfile.write(body[: server.cuts.pop(0)] if server.cuts else body)
        return None

    do_HEAD = do_GET

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def reader(server, name="a.jsonl", **options):
    """Loads now, and returns what reads the texts."""
    recipe = recipe_of(load(f"{server.url}/{name}", on_error="skip", **options)["train"])
    return lambda: [text for batch in reading.batches(recipe, 1) for text in batch["text"].to_pylist()]


FRAMINGS = {
    "length": {},
    "length for HEAD alone": {"sized": ["HEAD"]},
    "chunked": {"chunked": True},
    "gzip": {"coding": "gzip", "body": gzip.compress(LINES, 0)},
    "gzip in chunks": {"coding": "gzip", "body": gzip.compress(LINES, 0), "chunked": True},
    "gzip with no length": {"coding": "gzip", "body": gzip.compress(LINES, 0), "sized": []},
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_body_that_is_always_cut_short_fails(framing, server):
    vars(server).update(FRAMINGS[framing])
    texts = reader(server)
    assert texts() == TEXTS
    server.cuts = [HALF] * 20
    with pytest.raises((UnavailableError, InputError), match=r"Cannot read|cut short"):
        texts()


def test_an_encoded_body_that_matches_its_length_but_lacks_its_end_fails(server):
    server.coding, server.body = "gzip", gzip.compress(LINES, 0)[:HALF]
    with pytest.raises(InputError, match="cut short"):
        reader(server)()


@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize("framing", [{}, {"sized": []}, FRAMINGS["chunked"], FRAMINGS["gzip"]], ids=range(4))
def test_a_download_goes_on_after_a_cut(framing, ranges, server):
    vars(server).update(framing, ranges=ranges)
    texts = reader(server)
    server.cuts = [HALF]
    assert texts() == TEXTS


def test_an_end_that_nothing_proves_is_never_taken_in_silence(server, caplog):
    server.sized = []
    texts = reader(server)
    assert texts() == TEXTS
    assert "does not say where" in caplog.text
    server.cuts = [HALF + 5] * 20
    with pytest.raises(UnavailableError, match="may be cut short"):
        texts()
    caplog.clear()
    server.cuts, server.ranges = [], True
    assert (texts(), caplog.text) == (TEXTS, "")


@pytest.mark.parametrize("times", [1, 2])
def test_a_gz_file_with_the_gzip_encoding_is_unpacked_as_often_as_it_was_packed(times, server):
    for _ in range(times):
        server.coding, server.body = "gzip", gzip.compress(server.body)
    assert reader(server, "a.jsonl.gz")() == TEXTS


def test_an_unknown_encoding_is_not_taken_for_text(server):
    server.coding = "compress"
    with pytest.raises(UnavailableError, match="content encoding 'compress'"):
        reader(server)()


def test_only_failures_that_may_pass_are_retried(server):
    server.statuses = [503, 503, 429, 500]
    texts = reader(server)
    server.statuses = [502, 504]
    assert texts() == TEXTS
    for status, requests in [(403, 1), (503, 5)]:
        server.statuses, server.targets = [status] * 20, []
        with pytest.raises(UnavailableError, match=str(status)):
            texts()
        assert len(server.targets) == requests


def test_a_signed_url_is_sent_as_it_was_typed(server):
    signed = "/a%3db%7E.jsonl?Credential=key%2F2026%2fs3&sig=a%2Bb%3D%3A+c"
    server.redirect = server.url + signed
    for name in (signed[1:], "moved.jsonl"):
        assert reader(server, name)() == TEXTS
    assert set(server.targets) == {signed, "/moved.jsonl"}


def test_what_cannot_be_sent_is_quoted(server):
    assert reader(server, "día 100%.jsonl")() == TEXTS
    assert set(server.targets) == {"/d%C3%ADa%20100%25.jsonl"}


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    with Server() as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert reader(server)() == TEXTS
        assert (set(proxy.targets), server.targets) == ({f"{server.url}/a.jsonl"}, [])
        monkeypatch.setenv("no_proxy", urlsplit(server.url).hostname)
        assert reader(server)() == TEXTS
        assert set(server.targets) == {"/a.jsonl"}
        proxy.shutdown()


@pytest.mark.parametrize("change", [{"version": "v2"}, {"body": LINES[:HALF]}, {"body": LINES * 2}], ids=range(3))
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_file_that_changes_on_the_server(when, change, server):
    texts = reader(server)
    server.after_get = lambda: vars(server).update(change)
    if when == "before":
        server.after_get()
    with pytest.raises(UnsoundWorkError, match=r"a\.jsonl has changed"):
        texts()


def test_two_versions_are_not_joined_after_a_cut(server):
    server.version, server.sized = None, ["HEAD"]
    texts = reader(server)
    server.cuts, server.after_get = [HALF], lambda: setattr(server, "body", LINES.upper())
    with pytest.raises(UnsoundWorkError, match="has changed"):
        texts()


def test_a_signature_may_run_out_during_the_download(server):
    texts = reader(server)
    server.after_get = lambda: server.statuses.extend([403] * 9)
    assert texts() == TEXTS
