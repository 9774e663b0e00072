import pickle

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.arrays.batch import Batch
from databundle.base.errors import InputError
from databundle.pipes import mask_pii
from databundle.pipes.mask_pii import ADDRESSES, EMAILS, MaskPII

MASKED = {
    "Write to Jo.Ann+news@mail.uni-bonn.DE.": "Write to email@example.com.",
    "<a@b.co>,'c_d@e.org'": "<email@example.com>,'email@example.com'",
    "see...jo@x.xn--p1ai": "see...email@example.com",
    "请写信给li@x.cn或8.8.8.8。": "请写信给email@example.com或192.0.2.1。",
    "http://93.184.216.34:80/ and 1.1.1.1-1.1.1.9.": "http://192.0.2.1:80/ and 192.0.2.1-192.0.2.1.",
    "root@172.32.0.1 ::ffff:8.8.4.4": "root@192.0.2.1 ::ffff:192.0.2.1",
    "[2606:4700:4700::1111]:53": "[2001:db8::1]:53",
    "IPv6:2A00:1450:4001:81b:0:0:0:200e.": "IPv6:2001:db8::1.",
    "2a00:1450::/32 2a00:1::8.8.8.8": "2001:db8::1/32 2001:db8::1",
    "2020:10:8.8.8.8": "2020:10:192.0.2.1",
}
KEPT = [
    "v1.2.3.4.5 v1.2.3.4 1.2.3.4.5 lib-1.2.3.4.tar.gz 1.2.3.256 1.000.000.000",
    "10.1.2.3 127.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 255.255.255.0 224.0.0.1",
    "::1 fe80::2abc:1:2 fd00:2abc:1::1 fd00:1:2abc:1::1 2001:db8::7 std::vector a[2000::2] 2020:10:15:32:01",
    "2a00:" * 15 + "2a00",
    "icon@2x.png icon@2x.min.JPG react@18.2.0 @name.surname me@localhost a @ b.com",
    "email@example.com 192.0.2.1 2001:db8::1",
    "",
]


def masked(cells, pipe=None):
    batch = (pipe or MaskPII())(Batch(pa.RecordBatch.from_pydict({"text": cells})))
    return batch["text"].to_pylist(), {what: count for (_, what), count in batch.counts.items()}


@pytest.mark.parametrize("pipe", [MaskPII(), pickle.loads(pickle.dumps(MaskPII().plain()))], ids=["fast", "plain"])
def test_what_is_masked_and_what_stays(pipe):
    assert masked([*KEPT, *MASKED], pipe) == ([*KEPT, *MASKED.values()], {EMAILS: 5, ADDRESSES: 11})
    assert masked(list(MASKED.values()), pipe) == (list(MASKED.values()), {})


def test_lists_and_missing_values_keep_their_shape():
    assert masked([None, "a@b.co", ""])[0] == [None, "email@example.com", ""]
    lists = [["a@b.co", None, "8.8."], None, [], ["8.8", "8.8.8.8"]]
    assert masked(lists)[0] == [["email@example.com", None, "8.8."], None, [], ["8.8", "192.0.2.1"]]
    assert masked(pa.array([], pa.string())) == ([], {})


def test_a_field_that_is_not_text_is_refused():
    with pytest.raises(InputError, match="must hold text"):
        MaskPII("n").process(DataBundle(datasets={"train": DataSet({"n": [1]})}))["train"][0]


def test_long_runs_of_near_misses():
    texts = [unit * 50_000 + "@x.y 8.8.8.8" for unit in ("a.", "1.", "a@", "2a00:")]
    assert masked(texts) == ([text.replace("8.8.8.8", "192.0.2.1") for text in texts], {ADDRESSES: 4})


fragments = st.sampled_from([*MASKED, "a@b.co", "8.8.8.8", "2a00:1::2", "2a00:1::", "::", *"@.:-_%+ \n\0a28é中", " "])
texts = st.lists(fragments, max_size=12).map("".join)


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(texts | st.none(), max_size=5), st.sampled_from([1, 3, 16, 256]))
def test_the_screen_changes_nothing(cells, block):
    column = pa.array(["a@b.co", *cells], pa.large_string())[1:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_pii, "_SCREENED_BYTES", block)
        assert masked(column) == masked(column, MaskPII().plain())
