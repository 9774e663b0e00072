"""What `save_to_disk` of Hugging Face's `datasets` writes."""

from databundle.base.errors import InputError
from databundle.loaders.declaring.declaration import Declared, Folder

DICT_INDEX, STATE = "dataset_dict.json", "state.json"


def from_saved(folder: Folder) -> Declared | None:
    def files(root: str) -> list[str]:
        return [root + entry["filename"] for entry in folder.json(root + STATE)["_data_files"]]

    present = set(folder.paths)
    try:
        if DICT_INDEX in present:
            splits = {split: files(split + "/") for split in folder.json(DICT_INDEX)["splits"]}
        elif {STATE, "dataset_info.json"} <= present:
            splits = {"train": files("")}
        else:
            return None
    except (KeyError, TypeError):
        raise InputError(
            f"{folder.place} comes from save_to_disk, but its list of files is missing or damaged. Save it again."
        ) from None
    if absent := [path for paths in splits.values() for path in paths if path not in present]:
        raise InputError(f"{folder.address(absent[0])} does not exist, but save_to_disk wrote it. Save it again.")
    return folder.reading(splits, lambda _: "not among the data files that save_to_disk lists")
