import pytest

from databundle import load_tokenizer
from databundle.base.errors import InputError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 499723\n"


@pytest.mark.parametrize(
    ("pointer", "others"),
    [
        ("tokenizer.json", {}),
        ("tokenizer.model", {}),
        ("spiece.model", {"config.json": "{}", "model.safetensors": POINTER}),
        ("vocab.txt", {}),
        ("merges.txt", {"vocab.json": '{"a": 0}'}),
        ("tokenizer_config.json", {"tokenizer.json": "{}"}),
    ],
)
def test_a_pointer_is_named(tmp_path, pointer, others):
    for name, text in {pointer: POINTER, **others}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{pointer} is only a git-LFS pointer.*git lfs pull"):
        load_tokenizer(tmp_path)
