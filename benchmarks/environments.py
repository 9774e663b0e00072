"""Virtual environments for the peers that cannot share ours, and a Ray cluster on this machine."""

import configparser
import contextlib
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from measure import CaseError, started

PROGRAMS = Path(__file__).resolve().parent / "programs"
_PROJECT = PROGRAMS.parent.parent

RAY_ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Also on Linux, this stops Ray from looking for an outward address.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # For this one cluster and its drivers.
}


def python_with(name: str, work: Path) -> Path:
    """The interpreter of an environment, which is set up if it is missing or its requirements have changed."""
    installs = {
        "datatrove": [["datatrove==0.10.1", "tokenizers<1", "orjson"]],
        "datatrove-minhash": [["datatrove==0.10.1", "tokenizers<1", "orjson", "spacy", "regex", "xxhash<4"]],
        "fastnlp": [["fastNLP==1.0.1", "setuptools<80"]],
        "tokenizers-1": [["tokenizers>=1,<2", *_own_requirements()], ["--no-deps", "--editable", str(_PROJECT)]],
    }[name]
    folder = work / "environments" / name
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != repr(installs):
        print(f"Setting up {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for arguments in installs:
            subprocess.run([python, "-m", "pip", "install", "-qq", *arguments], check=True, stdout=sys.stderr)
        stamp.write_text(repr(installs))
    return python


def _own_requirements() -> list[str]:
    """Without transformers, which holds tokenizers below 1.0, and datasets, which the command does not need."""
    setup = configparser.ConfigParser()
    setup.read(_PROJECT / "setup.cfg")
    requirements = setup["options"]["install_requires"].strip().splitlines()
    return [line for line in requirements if not line.startswith(("transformers", "tokenizers", "datasets"))]


@contextlib.contextmanager
def ray_cluster(environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the address of a cluster of one node."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {**environment, **RAY_ON_LOOPBACK, "HOME": home}
        command = [sys.executable, PROGRAMS / "ray_head.py", home]
        with started(command, environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
            assert head.stdout
            if not (address := head.stdout.readline().strip()):
                raise CaseError('Ray did not start. If it is missing, run: pip install ".[ray]"')
            try:
                yield address
            finally:
                head.communicate()
