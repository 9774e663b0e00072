"""The source of a run as its Scans saw it: one growth after another, each against those before it."""

import tempfile
from collections.abc import Iterator, Sequence

from databundle.base import storage
from databundle.base.settings import cache_folder
from databundle.recipe.narrowing import Narrowing, can_be_narrowed
from databundle.recipe.partition import Origin
from databundle.recipe.planner import Planner
from databundle.recipe.recipe import Recipe
from databundle.recipe.scans import Scanning
from databundle.store.manifest import Places, Reading


def as_scanned(recipes: Sequence[Recipe], readings: Sequence[Reading]) -> Iterator[Recipe]:
    """Recipes that together give the rows of these. Read each before asking for the next.

    Files that the run does not hold are left out, as a copy in one of them could take a document's place.
    """
    scanned = [each for each in recipes if can_be_narrowed(each) and any(isinstance(s, Scanning) for s in each.steps)]
    yield from (each for each in recipes if each not in scanned)
    if not scanned:
        return
    last = max((file.get("growth", 0) for reading in readings for file in reading["inputs"].values()), default=0)
    keys: dict[str, storage.FileRecord] = {}  # Made anew: a merge keeps none, and the check should not trust them.
    with tempfile.TemporaryDirectory(prefix="scan-", dir=cache_folder()) as scratch:
        for growth in range(last + 1):
            narrowed = list(map(_narrowing(readings, growth), scanned))
            planner, folder = Planner(), f"{scratch}/work"
            for recipe in narrowed:
                planner.route(recipe)
            for number, (survey, decision) in enumerate(planner.decisions.items()):
                if growth:
                    decision.against(keys, number)
                decision.take(f"{folder}/{number}", None, store=growth < last)
                survey.decision = decision
            yield from narrowed
            for number, decision in enumerate(planner.decisions.values()) if growth < last else ():
                for name, (address, record) in decision.stored_keys(growth, number).items():
                    storage.move(address, kept := Places(f"{scratch}/run").stored_key(name))
                    keys[kept] = record
            storage.remove_folder(folder)


def _narrowing(readings: Sequence[Reading], growth: int) -> Narrowing:
    def files_of(origin: Origin) -> list[str]:
        names = dict.fromkeys(file.name for file in origin.files)
        related = [each for each in readings if not names.keys().isdisjoint(each["inputs"])]
        if not related:  # A split that a Scan went over, and that was not written.
            return [] if growth else list(names)
        own = max(related, key=lambda each: (each["load"] == origin.arguments, len(names.keys() & each["inputs"])))
        return [name for name, file in own["inputs"].items() if name in names and file.get("growth", 0) == growth]

    return Narrowing(files_of)
