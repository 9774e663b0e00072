"""The flat formats in their trainers' own readers."""

import numpy as np
import pytest

from databundle import IndexedDataset

pytest.importorskip("torch")
datatrove = pytest.importorskip("datatrove.utils.dataset")

LENGTH = 16


@pytest.mark.parametrize("size", [1000, 70000])
@pytest.mark.parametrize("packing", [[], ["--pack", "concat", "--seq-length", LENGTH + 1]], ids=["plain", "packed"])
def test_datatrove_reads_nanotrons_folders(cli, corpus, tmp_path, size, packing):
    path, _ = corpus([" ".join(map(str, range(n, n + n % 7 + 1))) for n in range(200)])
    flags = ["--input", path, "--tokenizer", f"ids:{size}", "--split", "8,2,0", "--shuffle", "--shard-size", 300]
    for format in ("megatron", "nanotron"):
        assert cli("preprocess", *flags, *packing, "--output-format", format, "--output-prefix", format).status == 0
    for split in ("train", "valid"):
        pairs = [IndexedDataset(file) for file in sorted(tmp_path.glob(f"megatron_{split}_*.bin"))]
        streams = [pair.tokens(0, pair.num_tokens - pair.num_tokens % (LENGTH + 1)) for pair in pairs]
        windows = np.concatenate(streams).reshape(-1, LENGTH + 1).tolist()
        width = int((tmp_path / f"nanotron_{split}/nanotron_{split}_000000.ds.metadata").read_text().split()[0][-1])
        options = {"filename_pattern": "*.ds", "token_size": width, "return_positions": True}
        by_index, by_eod = (
            datatrove.DatatroveFolderDataset(
                f"{tmp_path}/nanotron_{split}", LENGTH, positions_from_eos_token_id=eod, **options
            )
            for eod in (None, size - 1)
        )
        assert [by_index[n]["input_ids"].tolist() for n in range(len(by_index))] == windows
        for n in range(len(windows) - bool(packing)):  # The last packed row ends in padding, which is EODs here.
            assert by_index[n]["positions"].tolist() == by_eod[n]["positions"].tolist()
