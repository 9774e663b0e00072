"""The keys that an earlier document has too."""

import numpy as np

from databundle.recipe.keys import firsts
from databundle.recipe.steps import Records


def later_keys(keys: Records, identity: tuple[str, ...], fields: tuple[str, ...] = ("position",)) -> Records:
    """Some fields of each, and as `kept` the position of the first document with that key."""
    kept = keys["position"][firsts(keys, identity)]
    later = np.flatnonzero(kept != keys["position"])
    verdicts = np.empty(len(later), [*((name, keys.dtype[name]) for name in fields), ("kept", "<i8")])
    verdicts["kept"] = kept[later]
    for name in fields:
        verdicts[name] = keys[name][later]
    return verdicts
