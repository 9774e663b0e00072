"""Times the last step of a run, in this release or the first: from shards in `work/staged` to finished output."""

import importlib.util
import json
import sys
import time

import fsspec
from common import report

manifest_file, prefix = sys.argv[1:]
with open(manifest_file) as file:
    manifest = json.load(file) | {"sidecars": {}}
staged = [(pair, f"{prefix}.meta/work/staged/{pair['name']}") for pair in manifest["pairs"]]

if importlib.util.find_spec("databundle.store"):
    from databundle.run.publishing import publish
    from databundle.store.commit import Staged
    from databundle.store.manifest import Places

    shards = [Staged(pair, {end: path + end for end in (".bin", ".idx")}, path + ".parquet") for pair, path in staged]
else:
    from databundle.shards.commit import Staged
    from databundle.shards.commit import commit as publish
    from databundle.shards.manifest import Places

    shards = [
        Staged(pair=pair, bin=path + ".bin", idx=path + ".idx", provenance=path + ".parquet") for pair, path in staged
    ]

fsspec.core.url_to_fs(prefix, use_listings_cache=False)[0].connect()  # A run has its client by now.
start = time.perf_counter()
publish(Places(prefix), manifest, shards, {})
report(time.perf_counter() - start)
