"""As much of S3 as putting files in place needs, on loopback. A full mock's own CPU time would be the limit."""

import contextlib
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree

_PAGE = 1000


class SlowS3(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        self.delay = delay
        self.objects: dict[str, bytes] = {}  # By "bucket/key".

    @property
    def environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextlib.contextmanager
def slow_s3(delay: float) -> Iterator[SlowS3]:
    with SlowS3(delay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Request(BaseHTTPRequestHandler):
    server: SlowS3
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay)
        status, body = self._answer(sent)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, sent: bytes) -> tuple[int, bytes]:
        url, objects = urlsplit(self.path), self.server.objects
        name, query = unquote(url.path).strip("/"), dict(parse_qsl(url.query, keep_blank_values=True))
        if "list-type" in query:
            return 200, self._listing(name, query).encode()
        if "delete" in query:
            for key in ElementTree.fromstring(sent).iterfind(".//{*}Key"):
                objects.pop(f"{name}/{key.text}", None)
            return 200, b"<DeleteResult/>"
        if self.command == "DELETE":
            objects.pop(name, None)
            return 204, b""
        if source := self.headers.get("x-amz-copy-source"):
            objects[name] = objects[unquote(source).lstrip("/")]
            return 200, b"<CopyObjectResult><ETag>0</ETag></CopyObjectResult>"
        if self.command == "PUT":
            objects[name] = sent
            return 200, b""
        return (200, objects[name]) if name in objects else (404, b"<Error><Code>NoSuchKey</Code></Error>")

    def _listing(self, bucket: str, query: dict[str, str]) -> str:
        prefix, entries = query.get("prefix", ""), {}
        for name, data in self.server.objects.copy().items():
            if name.startswith(f"{bucket}/{prefix}"):
                key = name.removeprefix(f"{bucket}/")
                end = key.find("/", len(prefix)) + 1 if query.get("delimiter") else 0
                entries[key[: end or None]] = len(data)
        start = int(query.get("continuation-token", 0))
        stop = start + int(query.get("max-keys", _PAGE))
        page = [
            f"<CommonPrefixes><Prefix>{quote(key)}</Prefix></CommonPrefixes>"
            if key.endswith("/")
            else f"<Contents><Key>{quote(key)}</Key><LastModified>2020-01-01T00:00:00.000Z</LastModified>"
            f"<Size>{size}</Size></Contents>"
            for key, size in sorted(entries.items())[start:stop]
        ]
        if stop < len(entries):
            page.append(f"<IsTruncated>true</IsTruncated><NextContinuationToken>{stop}</NextContinuationToken>")
        return f"<ListBucketResult><EncodingType>url</EncodingType>{''.join(page)}</ListBucketResult>"

    def log_message(self, *_: object) -> None:
        pass
