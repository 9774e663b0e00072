"""Input over HTTP and S3, from servers on loopback."""

import gzip
import http.server
import io
import json
import socket
import threading
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import write_megatron
from databundle.base.errors import InputError, UnavailableError, UnsoundWorkError
from databundle.loaders import files, load
from databundle.pipes import Tokenize
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

DOCUMENTS = [f"document {number} " * 20 for number in range(100)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()


def contents():
    table, archive = io.BytesIO(), io.BytesIO()
    pq.write_table(pa.table({"text": DOCUMENTS}), table, row_group_size=20, compression="none")
    with zipfile.ZipFile(archive, "w") as opened:
        opened.writestr("a.jsonl", LINES)
    return {
        "a.jsonl": LINES,
        "a.jsonl.gz": gzip.compress(LINES),
        "a.parquet": table.getvalue(),
        "a.zip": archive.getvalue(),
    }


FILES = contents()


class Handler(http.server.BaseHTTPRequestHandler):
    """The first step of the path says how the server behaves."""

    def do_GET(self):
        _, manner, name = self.path.partition("?")[0].split("/", 2)
        if name not in FILES or manner == "private":
            return self.send_error(403 if manner == "private" else 404)
        data, status = FILES[name], 200
        if manner == "ranges" and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data, status = data[first : last + 1], 206
        self.send_response(status)
        self.send_header("ETag", "v1")
        if manner != "unsized":
            self.send_header("Content-Length", len(data))
        self.end_headers()
        return self.command == "GET" and self.wfile.write(data[: len(data) // 2] if manner == "cut" else data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def closed_host():
    with socket.socket() as held:  # Bound but not listening, so that it refuses connections.
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("manner", ["plain", "ranges", "unsized"])
@pytest.mark.parametrize("name", FILES)
def test_http_with_and_without_ranges(name, manner, host, read, small_batches, monkeypatch):
    monkeypatch.setattr(files, "_REMOTE_BLOCK", 4096)
    result = read(f"http://me:secret@{host}/{manner}/{name}?sig=secret")
    assert result.texts == DOCUMENTS
    assert result.recipe.origin.files[0].fingerprint == "v1"
    assert "secret" not in repr((result.recipe.origin, result.batches[0].place(0)))


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("plain/b.jsonl", InputError, "does not exist"),
        ("private/a.jsonl", UnavailableError, "403"),
        ("cut/a.jsonl", UnavailableError, "Cannot read"),
        ("cut/a.zip", UnavailableError, "Cannot read"),
    ],
)
def test_http_failures_are_clear_and_keep_secrets(path, error, message, host, read):
    with pytest.raises(error, match=message) as caught:
        read(f"http://me:secret@{host}/{path}?sig=secret", on_error="skip")
    assert "secret" not in str(caught.value)


def test_an_unreachable_web_server(closed_host):
    with pytest.raises(UnavailableError, match="Cannot read"):
        load(f"http://{closed_host}/a.jsonl")


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def use_s3(monkeypatch):
    import fsspec

    def use(host):
        settings = {"endpoint_url": f"http://{host}", "key": "dummy", "secret": "dummy"}
        retries = {"config_kwargs": {"retries": {"max_attempts": 0}}, "client_kwargs": {"region_name": "eu-west-1"}}
        monkeypatch.setitem(fsspec.config.conf, "s3", settings | retries)
        return fsspec.filesystem("s3")

    return use


def test_s3_ranges_folders_and_globs(s3_server, use_s3, read, small_batches):
    s3 = use_s3(s3_server)
    s3.mkdir("corpus")
    s3.pipe({f"corpus/all/{name}": data for name, data in FILES.items()})
    for name in FILES:
        result = read(f"s3://corpus/all/{name}")
        assert result.texts == DOCUMENTS
        assert (len(result.recipe.partitions) > 1) == (name != "a.jsonl.gz")
    bundles = (load(f"s3://corpus/{path}", exclude=["*.gz", "*.zip"]) for path in ["all/", "*/a.*"])
    by_folder, by_glob = (recipe_of(bundle["train"]).origin for bundle in bundles)
    assert by_folder.files == by_glob.files
    assert by_folder.files[0] == ("s3://corpus/all/a.jsonl", len(LINES), s3.info("corpus/all/a.jsonl")["ETag"])
    with pytest.raises(InputError, match="does not exist"):
        load("s3://corpus/b.jsonl")
    with pytest.raises(UnavailableError, match="no bucket 'absent'"):
        load("s3://absent/a.jsonl")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_counts_the_lines_before_a_bad_record(s3_server, use_s3, small_batches, monkeypatch, tmp_path):
    monkeypatch.setattr("databundle.execution.choice._LEAST_BYTES_TO_FORK", 0)
    s3 = use_s3(s3_server)
    s3.mkdir("damaged")
    s3.pipe("damaged/a.jsonl", b'{"text": "fine"}\n' * 1000 + b"{oops\n")
    with pytest.raises(InputError, match="line 1001: Bad JSON"):
        write_megatron(Tokenize("byte").process(load("s3://damaged/a.jsonl")), tmp_path / "a", num_proc=2)


@pytest.mark.parametrize("when", ["before", "during"])
def test_an_object_that_is_replaced_by_one_of_its_size(when, s3_server, use_s3, small_batches, monkeypatch):
    monkeypatch.setattr(files, "_REMOTE_BLOCK", 4096)
    s3 = use_s3(s3_server)
    s3.mkdir(when)
    s3.pipe(f"{when}/a.jsonl", LINES)
    batches = reading.batches(recipe_of(load(f"s3://{when}/a.jsonl")["train"]), 1)
    if when == "during":
        next(batches)
    s3.pipe(f"{when}/a.jsonl", LINES.replace(b"doc", b"Doc"))
    with pytest.raises(UnsoundWorkError, match=r"a\.jsonl has changed"):
        list(batches)


def test_s3_listings_go_past_a_thousand_keys(s3_server, use_s3):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    use_s3(s3_server).mkdir("many")
    for number in range(1005):
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object("many", f"{number:04}.txt", b"a")
    found = recipe_of(load("s3://many")["train"]).origin.files
    assert [file.name for file in found] == [f"s3://many/{number:04}.txt" for number in range(1005)]


def test_an_unreachable_s3_server(s3_server, use_s3, closed_host, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    use_s3(closed_host)
    with pytest.raises(UnavailableError, match=r"Cannot read s3://corpus/a\.jsonl"):
        load("s3://corpus/a.jsonl")
