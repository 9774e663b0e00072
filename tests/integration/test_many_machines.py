"""A Ray cluster of two nodes and an S3 server, both on loopback."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

pytest.importorskip("ray")
s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto.server")

ARRANGED = ["--split", "8,1,1", "--shuffle", "--pack", "best-fit", "--seq-length", "64", "--shard-size", "20k"]
SECRET = "dummy-secret-key"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("home"), free_port()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks the clouds' metadata services where it is.
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "HOME": str(home),
        "DATABUNDLE_BATCH_BYTES": "512",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray swaps 127.0.0.1 for the outward address.
        "RAY_worker_niceness": "0",  # Or the workers starve beside the other checks.
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "1000",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


@pytest.fixture(scope="module")
def bucket(environment):
    url = environment["AWS_ENDPOINT_URL"]
    port = int(url.rpartition(":")[2])
    server = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    process = subprocess.Popen(server, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: listens(port))
        filesystem = s3fs.S3FileSystem(key="dummy", secret=SECRET, endpoint_url=url, use_listings_cache=False)
        filesystem.mkdir("bucket")
        yield filesystem
    finally:
        kill_tree(process.pid)
        process.wait()


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
nodes = [cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False) for _ in range(2)]
print(cluster.address, nodes[1].all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(environment):
    """The address, and the process at the top of the second node."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=environment, **pipes) as process:
        try:
            address, node = process.stdout.readline().split()
            yield address, int(node)
        finally:
            kill_tree(process.pid)


@pytest.fixture
def on_ray(cluster):
    return ["--executor", "ray", "--ray-address", cluster[0]]


@pytest.fixture
def start(environment, tmp_path):
    def start(*args, **more):
        command = [sys.executable, *([] if args[0] == "-c" else ["-m", "databundle.scripts.main"]), *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=environment | more, cwd=tmp_path, **pipes)

    return start


def ends(process, status=0):
    printed = process.communicate(timeout=240)[0]
    assert process.returncode == status and "Traceback" not in printed and SECRET not in printed, printed
    return printed


def preprocess(source, prefix, *flags):
    return ["preprocess", "--input", source, "--tokenizer", "byte", "--output-prefix", prefix, *flags]


def counts_in(folder):
    return json.loads(Path(folder, "a.meta/manifest.json").read_text())["counts"]


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.slow), ARRANGED], ids=["plain", "arranged"])
def test_local_ray_and_a_job_array_agree(start, cli, corpus, pairs_in, on_ray, flags, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "512")
    path = corpus(600)[0]
    path.write_text(path.read_text().replace('{"text": "500 ', "{oops"))
    flags = [*flags, "--on-error", "skip"]
    cli(*preprocess(path, "local/a", *flags))
    ends(start(*preprocess(path, "ray/a", *flags, *on_ray)))
    array = preprocess(path, "array/a", *flags, "--world-size", 3)
    for member in [start(*array, "--rank", rank) for rank in range(3)]:
        ends(member)
    cli(*array, "--finish")
    assert pairs_in("local") == pairs_in("ray") == pairs_in("array") != {}
    assert counts_in("local") == counts_in("ray") == counts_in("array")
    assert json.loads(Path("ray/a.meta/bad_records.jsonl").read_text())["line"] == 501
    assert cli("verify", "ray/a", "--source").status == 0


@pytest.mark.parametrize("format", ["megatron", pytest.param("parquet", marks=pytest.mark.slow)])
def test_conversations_are_the_same_on_ray_and_as_a_job_array(start, cli, on_ray, format, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "512")
    records = ({"instruction": f"{n} " + "why " * (n % 17), "output": "so " * (1 + n % 5)} for n in range(200))
    Path("chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    Path("chat.jinja").write_text("{{ strftime_now('%d') }}" + turns + "{{ 'assistant:' * add_generation_prompt }}")
    flags = [*ARRANGED, "--chat", "--chat-template", "chat.jinja", "--max-length", 64, "--output-format", format]
    cli(*preprocess("chats.jsonl", "local/a", *flags))
    ends(start(*preprocess("chats.jsonl", "ray/a", *flags, *on_ray)))
    for step in (["--rank", 0], ["--rank", 1], ["--finish"]):
        cli(*preprocess("chats.jsonl", "array/a", *flags, "--world-size", 2, *step))
    files = [{file.name: file.read_bytes() for file in Path(each).glob("a_*")} for each in ("local", "ray", "array")]
    assert files[0] == files[1] == files[2] != {}
    assert counts_in("local") == counts_in("ray") == counts_in("array")
    assert counts_in("ray")["messages"]["dropped"]["no label left after truncation"] > 0
    assert cli("verify", "ray/a", "--source").status == 0


def test_a_bad_record_reads_the_same_on_ray(start, cli, corpus, on_ray):
    path = corpus(1000)[0]
    path.write_text(path.read_text().replace('{"text": "900 ', "{oops").replace('{"text": "700 ', "{oops"))
    local = cli(*preprocess(path, "local/a")).err.splitlines()[-1]
    assert "line 701" in local and local in ends(start(*preprocess(path, "ray/a", *on_ray)), 1)


def test_a_run_begun_locally_survives_a_lost_driver_on_ray(start, cli, corpus, pairs_in, on_ray, tmp_path):
    command = preprocess(path := corpus(3000)[0], "run/a")
    for flags in ([], on_ray):
        before = len(list(tmp_path.glob("run/a.meta/work/*/0/*.part")))
        driver = start(*command, *flags)
        wait_for(lambda before=before: len(list(tmp_path.glob("run/a.meta/work/*/0/*.part"))) > before)
        driver.kill()
        ends(driver, -signal.SIGKILL)
    assert "Resuming" in ends(start(*command, *on_ray))
    cli(*preprocess(path, "whole/a"))
    assert pairs_in("run") == pairs_in("whole") != {}


@pytest.mark.slow
def test_bucket_to_bucket_is_interrupted_and_resumed_on_ray(start, cli, corpus, pairs_in, bucket, on_ray):
    bucket.put(str(path := corpus(1000)[0]), "bucket/in/corpus.jsonl")
    command = preprocess("s3://bucket/in", "s3://bucket/out/a", *ARRANGED)
    driver = start(*command)
    wait_for(lambda: any(name.endswith(".part") for name in bucket.find("bucket/out")))
    driver.kill()
    ends(driver, -signal.SIGKILL)
    assert "Resuming" in ends(start(*command, *on_ray))
    cli(*preprocess(path, "local/a", *ARRANGED))
    bucket.get("bucket/out", "fetched", recursive=True)
    assert pairs_in("fetched") == pairs_in("local") != {}
    assert sorted(os.listdir("fetched/a.meta")) == sorted(os.listdir("local/a.meta"))
    assert SECRET not in Path("fetched/a.meta/manifest.json").read_text()
    assert "skipped" not in ends(start("verify", "s3://bucket/out/a", "--source"))
    assert "s3://bucket/in/corpus.jsonl, line" in ends(start("inspect", "s3://bucket/out/a", "--doc", 3))
    assert "nothing to do" in ends(start(*command))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "flags"), [("llmc", []), ("nanogpt", ["--split", "8,2,0"]), ("olmo", ARRANGED), ("nanotron", ARRANGED)]
)
def test_flat_formats_are_the_same_on_ray_in_a_bucket_and_as_a_job_array(start, corpus, bucket, on_ray, format, flags):
    path, flags = corpus(300)[0], ["--output-format", format, *flags]
    ends(start(*preprocess(path, "local/a", *flags)))
    ends(start(*preprocess(path, f"s3://bucket/{format}/a", *flags, *on_ray)))
    for step in (["--rank", 0], ["--rank", 1], ["--finish"]):
        ends(start(*preprocess(path, "array/a", *flags, "--world-size", 2, *step)))
    local = path.parent / "local"
    names = [str(file.relative_to(local)) for file in local.rglob("*") if file.is_file() and ".meta/" not in str(file)]
    assert names
    for name in names:
        in_array = (path.parent / "array" / name).read_bytes()
        assert (local / name).read_bytes() == bucket.cat(f"bucket/{format}/{name}") == in_array
    assert "skipped" not in ends(start("verify", f"s3://bucket/{format}/a", "--source"))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("flags", [["--shuffle", "--columns", "text"], ARRANGED])
def test_rows_are_the_same_on_ray_in_a_bucket(start, corpus, bucket, on_ray, format, flags):
    path, folder, flags = corpus(300)[0], f"bucket/{format}{len(flags)}", ["--output-format", format, *flags]
    ends(start(*preprocess(path, "local/a", *flags)))
    ends(start(*preprocess(path, f"s3://{folder}/a", *flags, *on_ray)))
    files = list(path.parent.glob(f"local/*.{format}"))
    assert [file.read_bytes() for file in files] == [bucket.cat(f"{folder}/{file.name}") for file in files] != []
    assert "skipped" not in ends(start("verify", f"s3://{folder}/a", "--source"))


def test_a_large_pair_goes_up_in_parts(start, bucket, corpus):
    path, texts = corpus([f"{number:02}" + "x" * 10**6 for number in range(40)])
    ends(start(*preprocess(path, "s3://bucket/big/a"), DATABUNDLE_BATCH_BYTES=""))
    assert bucket.cat("bucket/big/a_text_document.bin") == "".join(text + "\u0100" for text in texts).encode(
        "utf-16-le"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output-prefix", "s3://no-such-bucket/a"], "Cannot write s3://no-such-bucket"),
        (["--executor", "ray", "--ray-address", "127.0.0.1:{port}"], "Cannot reach a Ray cluster"),
    ],
)
def test_what_cannot_be_reached_is_named_before_any_work(start, corpus, bucket, tmp_path, flags, message):
    flags = [flag.format(port=free_port()) for flag in flags]
    assert message in ends(start(*preprocess(corpus(3)[0], "a", *flags)), 1)
    assert os.listdir(tmp_path) == ["corpus.jsonl"]


def test_output_that_workers_cannot_see_is_refused(start, corpus, on_ray):
    # /proc/self/cwd is another folder in each process, as a local disk is on each machine.
    assert "cannot see the output folder" in ends(start(*preprocess(corpus(3)[0], "/proc/self/cwd/a", *on_ray)), 2)


@pytest.mark.slow
def test_with_no_address_ray_starts_here(start, cli, corpus, pairs_in):
    ends(start(*preprocess(path := corpus(300)[0], "ray/a", "--executor", "ray")))
    cli(*preprocess(path, "local/a"))
    assert pairs_in("ray") == pairs_in("local") != {}


@pytest.mark.slow
def test_a_cluster_from_ray_start_is_joined(start, cli, corpus, pairs_in, environment):
    port = free_port()
    flags = f"start --head --block --node-ip-address 127.0.0.1 --port {port} --include-dashboard false --num-cpus 1"
    command = [Path(sys.executable).with_name("ray"), *flags.split(), "--disable-usage-stats"]
    with subprocess.Popen(command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE) as head:
        try:
            assert any(b"Ray runtime started" in line for line in head.stdout)
            ends(
                start(
                    *preprocess(
                        path := corpus(9)[0], "ray/a", "--executor", "ray", "--ray-address", f"127.0.0.1:{port}"
                    )
                )
            )
        finally:
            kill_tree(head.pid)
    cli(*preprocess(path, "local/a"))
    assert pairs_in("ray") == pairs_in("local") != {}


FAILING_LAMBDAS = """
import os, sys
from databundle import write_megatron
from databundle.base.errors import WorkerDiedError
from databundle.loaders import load
from databundle.pipes import Tokenize

class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code

def refuse(text):
    raise Refusal(7, "no")

def write(function, prefix):
    bundle = load("corpus.jsonl").apply_field(function, "text", "text", lazy=True)
    write_megatron(Tokenize("byte").process(bundle), prefix, executor="ray", ray_address=sys.argv[1])

try:
    write(refuse, "one/a")
except Refusal as error:
    print("caught", error.code, error)
from databundle.execution import ray_cluster
ray_cluster._RETRIES = 0
try:
    write(lambda text: os._exit(1), "two/a")
except WorkerDiedError as error:
    print(error)
"""


def test_a_users_exception_and_a_dead_worker_come_back_from_ray(start, corpus, cluster):
    corpus(3)
    printed = ends(start("-c", FAILING_LAMBDAS, cluster[0]))
    assert "caught 7 7: no" in printed and "A Ray worker or its node died" in printed


def test_an_error_that_a_ray_worker_rewraps_keeps_its_flags(start, corpus, on_ray):
    command = preprocess(corpus(["far too long"])[0], "a", "--pad", 4, *on_ray)
    assert "line 1: " in (printed := ends(start(*command), 1)) and "--max-length" in printed


SLOW_LAMBDA = """
import os, sys, time
from databundle import write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Tokenize

seen = os.path.abspath("seen")
def slowly(text):
    open(f"{seen}/{os.getpid()}", "w").close()
    time.sleep(0.004)
    return text
bundle = load("corpus.jsonl").apply_field(lambda text: slowly(text), "text", "text", lazy=True)
write_megatron((Tokenize("byte") | AppendEOD()).process(bundle), "ray/a", executor="ray", ray_address=sys.argv[1])
"""


@pytest.mark.slow
def test_a_node_is_killed_while_it_runs_a_users_function(start, cli, corpus, pairs_in, cluster, tmp_path):
    """Last in this file, as it leaves the cluster with one node."""
    path, (address, node) = corpus(1500)[0], cluster
    (tmp_path / "seen").mkdir()
    driver = start("-c", SLOW_LAMBDA, address)
    wait_for(lambda: {str(p.pid) for p in psutil.Process(node).children(recursive=True)} & set(os.listdir("seen")))
    kill_tree(node)
    assert driver.poll() is None
    assert driver.wait(240) == 0, driver.stdout.read()
    cli(*preprocess(path, "local/a"))
    assert pairs_in("ray") == pairs_in("local") != {}


DEDUPLICATE = """
import sys
from databundle import write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Deduplicate, Tokenize

path, address, *methods = sys.argv[1:]
ids = Tokenize("byte") | AppendEOD()
write_megatron((Deduplicate(*methods) | ids).process(load("earlier.jsonl")), "earlier/a", num_proc=1)
recipe = Deduplicate(*methods, against="earlier/a") | ids
write_megatron(recipe.process(load(path)), "local/a", num_proc=1)
write_megatron(recipe.process(load(path)), "ray/a", executor="ray", ray_address=address)
"""


@pytest.mark.parametrize("more", [(), pytest.param(("near", "lines"), marks=pytest.mark.slow)], ids=["exact", "all"])
def test_ray_finds_copies_across_partitions(start, corpus, pairs_in, cluster, tmp_path, more):
    corpus(["text 399 " * 8], "earlier.jsonl")
    path = corpus([f"text {n % 400} " * 8 for n in range(1000)])[0]
    ends(start("-c", DEDUPLICATE, path, cluster[0], "exact", *more))
    assert pairs_in(tmp_path / "ray") == pairs_in(tmp_path / "local") != {}
    assert counts_in(tmp_path / "ray") == counts_in(tmp_path / "local")
    assert counts_in(tmp_path / "ray")["text"]["dropped"] == {"exact duplicate": 601}
    listed = pq.read_table(tmp_path / "ray/a.meta/dropped.parquet")
    assert listed["line"].to_pylist() == list(range(400, 1001))
    assert listed["match_line"].to_pylist() == [n % 400 + 1 if n % 400 < 399 else 1 for n in range(399, 1000)]
    keys = [{p.name: p.read_bytes() for p in (tmp_path / run / "a.meta/keys").iterdir()} for run in ("ray", "local")]
    assert keys[0] == keys[1] != {}
    assert listed.to_pylist() == pq.read_table(tmp_path / "local/a.meta/dropped.parquet").to_pylist()


def test_dropped_documents_are_listed_in_a_bucket(start, corpus, bucket):
    path = corpus(["text " * 20, "", "more"] * 5)[0]
    ends(start(*preprocess(path, "s3://bucket/dropped/a")))
    with bucket.open("bucket/dropped/a.meta/dropped.parquet") as file:
        assert pq.read_table(file)["line"].to_pylist() == [2, 5, 8, 11, 14]


@pytest.mark.slow
def test_ray_grows_a_run_as_one_machine_does(start, cli, corpus, pairs_in, on_ray, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "512")
    flags = ["--dedup", "exact", "--split", "3,1", "--incremental"]
    old, new = (corpus([f"text {n} " * 8 for n in range(size)], f"{size}.jsonl")[0] for size in (50, 400))
    for folder in ("local", "ray"):
        cli(*preprocess(old, f"{folder}/a", *flags))
    cli(*preprocess(f"{new},{old}", "local/a", *flags))
    assert "Added 350 of the 400" in ends(start(*preprocess(f"{new},{old}", "ray/a", *flags, *on_ray)))
    assert pairs_in("ray") == pairs_in("local")
