"""Hands `commit` what a format adds to a run, and what the run replaces."""

import contextlib
from collections.abc import Sequence

from databundle.base import bulk
from databundle.base.errors import InputError
from databundle.base.terminal import log
from databundle.formats.catalog import writer_of
from databundle.store.commit import Sidecars, Staged, commit, earlier_files, earlier_reports
from databundle.store.manifest import Manifest, Places, read_manifest


def publish(places: Places, manifest: Manifest, shards: Sequence[Staged], sidecars: Sidecars) -> None:
    writer = before = writer_of(manifest)
    writer.check_place(places, manifest["run"])
    settings = writer.settings(places, manifest)
    if "growths" in manifest:  # All that the run had stays, and a report no longer describes it.
        commit(places, manifest, shards, writer.extensions, sidecars, settings, earlier_reports(places))
        return
    with contextlib.suppress(InputError):  # A damaged manifest is replaced like any other.
        before = writer_of(read_manifest(places) or manifest)
    last_files = (places.pair(shard.pair["name"]) + writer.extensions[-1] for shard in shards)
    if writer.replacement_warning and bulk.sizes(last_files):
        log.warning("%s", writer.replacement_warning)
    own = before.own_shards(places.stem, places.recorded_shards())
    earlier = earlier_files(places, own, before.extensions, before.settings_patterns)
    commit(places, manifest, shards, writer.extensions, sidecars, settings, earlier)
