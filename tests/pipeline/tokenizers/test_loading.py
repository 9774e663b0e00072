import base64
import http.server
import io
import json
import os
import pickle
import subprocess
import sys
import threading

import pyarrow as pa
import pytest

from databundle.base.errors import InputError, RowError, UsageError
from databundle.tokenizers import Tokenizer, TokenVocabulary, load_tokenizer
from databundle.tokenizers.conversion import _PATTERNS, definition_of

TEXT = "Hello, World! Ünïcode 中文  12345 doesn't\n\tend"


def ids_of(tokenizer, text, **options):
    return tokenizer.encode_batch(pa.array([text]), **options).ids.tolist()


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def words(*tokens, specials=(), **components):
    model = {"type": "WordLevel", "vocab": {token: i for i, token in enumerate(tokens)}, "unk_token": "?"}
    return json.loads(definition_of(model, specials, pre_tokenizer={"type": "WhitespaceSplit"}, **components))


@pytest.mark.parametrize(
    ("name", "size", "eod", "pad", "template"),
    [
        ("byte", 258, 256, 257, ((), ())),
        ("ids:70000", 70000, 69999, None, ((), ())),
        ("20B", 50277, 0, 1, ((), ())),
        ("gpt2", 50257, 50256, None, ((), ())),
        ("bert-base-uncased", 30522, 102, 0, ((101,), (102,))),
        ("google-t5/t5-small", 32100, 1, 0, ((), (1,))),
    ],
)
def test_sizes_and_special_ids(name, size, eod, pad, template):
    tokenizer = load_tokenizer(name)
    assert (tokenizer.size, tokenizer.eod_id, tokenizer.pad_id, tokenizer.template) == (size, eod, pad, template)
    for copy in (pickle.loads(pickle.dumps(tokenizer)), Tokenizer.from_json(tokenizer.to_json())):
        assert (copy.name, copy.fingerprint, copy.encode("1 2")) == (
            name,
            tokenizer.fingerprint,
            tokenizer.encode("1 2"),
        )


@pytest.mark.parametrize("name", ["byte", "20B", "gpt2"])
def test_pieces_and_decoding_give_the_text_back(name):
    tokenizer, text = load_tokenizer(name), TEXT + "<|endoftext|>"
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))) == text.encode()
    assert tokenizer.decode(tokenizer.encode(text)) == text
    with pytest.raises(InputError, match="no id"):
        tokenizer.decode([tokenizer.size])


def test_stored_form(tmp_path):
    stored = json.loads(load_tokenizer("byte", vocab_size=512, eod_token=0).to_json())
    loaded = load_tokenizer(write_json(tmp_path / "tokenizer.json", stored))
    assert (loaded.size, loaded.eod_id, loaded.encode("é")) == (512, 0, [0xC3, 0xA9])
    assert loaded.fingerprint != load_tokenizer("byte", vocab_size=512).fingerprint
    with pytest.raises(InputError, match="Upgrade"):
        Tokenizer.from_json(json.dumps({**stored, "version": 2}))
    with pytest.raises(InputError, match="damaged"):
        Tokenizer.from_json("[]")


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?"}
    path = write_json(tmp_path / "t.json", words("?", "a", truncation=truncation, padding=padding))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert load_tokenizer(path).encode("a a a a") == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("config", "eod"),
    [
        ({"eos_token": {"content": "E"}, "sep_token": "S"}, 1),
        ({"eos_token": None, "sep_token": "S"}, 2),
        ({}, 3),
    ],
)
def test_eod_is_eos_then_sep_then_end_of_text(tmp_path, config, eod):
    tokens = ("?", "E", "S", "<|endoftext|>", "</s>")
    write_json(tmp_path / "tokenizer.json", words(*tokens, specials=tokens[3:]))
    write_json(tmp_path / "tokenizer_config.json", config)
    assert load_tokenizer(tmp_path).eod_id == eod


def test_size_is_the_highest_id_plus_one(tmp_path):
    definition = words("?", "a")
    definition["model"]["vocab"]["far"] = 70000
    tokenizer = load_tokenizer(write_json(tmp_path / "t.json", definition))
    assert (tokenizer.size, tokenizer.encode("far a"), tokenizer.eod_id) == (70001, [70000, 1], None)


def test_added_tokens_and_chosen_ids():
    tokenizer = load_tokenizer("gpt2", added_tokens=["<|padding|>", "<|endoftext|>"], eod_token="\n")
    assert (tokenizer.size, tokenizer.pad_id, tokenizer.eod_id) == (50258, 50257, 198)
    assert ids_of(tokenizer, "a<|padding|>") == [64, 50257]
    with pytest.raises(UsageError, match="no token '<eos>'"):
        load_tokenizer("gpt2", eod_token="<eos>")
    with pytest.raises(UsageError, match="lowercase cannot be used"):
        load_tokenizer("gpt2", lowercase=True)


@pytest.fixture
def gpt2_files(tmp_path):
    model = json.loads(load_tokenizer("gpt2")._source)["model"]
    (tmp_path / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *model["merges"], ""]).encode())
    return write_json(tmp_path / "vocab.json", model["vocab"])


def test_vocab_with_merges(gpt2_files, tmp_path):
    text = TEXT + " ## #<|endoftext|>"
    assert ids_of(load_tokenizer(tmp_path), text) == load_tokenizer("gpt2").encode(text)
    merges = (tmp_path / "merges.txt").rename(tmp_path / "other.bpe")
    with pytest.raises(InputError, match=r"merges\.txt"):
        load_tokenizer(gpt2_files)
    assert load_tokenizer(gpt2_files, merges_file=merges).eod_id == 50256
    assert load_tokenizer(gpt2_files, merges_file=merges, special_tokens=["!"]).special_tokens == {"!": 0}


def test_folder_that_only_transformers_can_read(gpt2_files, tmp_path):
    pytest.importorskip("transformers")
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True})
    assert load_tokenizer(tmp_path).encode(TEXT) == load_tokenizer("gpt2").encode(" " + TEXT)


def test_bert_vocabulary(tmp_path):
    bert = load_tokenizer("bert-base-uncased")
    path = tmp_path / "vocab.txt"
    path.write_text("".join(f"{word}\n" for word, _ in TokenVocabulary(bert)))
    assert load_tokenizer(path).encode(TEXT + "[MASK]") == bert.encode(TEXT + "[MASK]")
    assert load_tokenizer(path, lowercase=False).encode("Hello") == [101, 100, 102]
    path.write_bytes(b"[UNK]\r\n[CLS]\r\n[SEP]\r\nHello\r\nhello")
    assert (load_tokenizer(path).encode("Hello hello"), load_tokenizer(path).eod_id) == ([1, 3, 4, 2], 2)


def test_sentencepiece(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    model, lines = io.BytesIO(), iter(["the quick brown fox jumps over the lazy dog"] * 20)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type="bpe", vocab_size=300, byte_fallback=True, minloglevel=2
    )
    (path := tmp_path / "sp.model").write_bytes(model.getvalue())
    plain, tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(path)).encode, load_tokenizer(path)
    assert (tokenizer.size, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eod_id) == (300, 0, 1, 2)
    assert tokenizer.encode(TEXT) == plain(TEXT)
    assert tokenizer.decode([*tokenizer.encode("the 中 fox"), 2]) == "the 中 fox</s>"
    assert tokenizer.encode("the</s>fox") == [*plain("the"), 2, *plain("fox")]
    assert ids_of(tokenizer, "the</s>", special_strings="text") == plain("the</s>")
    chosen = load_tokenizer(path, special_tokens=["<x>"])
    assert (chosen.size, chosen.encode("<x></s>")) == (301, [300, *plain("</s>")])


@pytest.fixture
def ranks():
    pytest.importorskip("tiktoken")
    pieces = [bytes([byte]) for byte in range(256)] + [b"ll", b"llo", b" W", b"12", b"oW"]
    return {piece: rank for rank, piece in enumerate(pieces)}


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_megatron_tiktoken(tmp_path, ranks, pattern):
    import tiktoken

    entries = [{"rank": r, "token_bytes": base64.b64encode(p).decode(), "token_str": None} for p, r in ranks.items()]
    path = write_json(tmp_path / "t.json", entries)
    tokenizer = load_tokenizer(path, pattern=pattern)
    plain = tiktoken.Encoding("t", pat_str=_PATTERNS[pattern], mergeable_ranks=ranks, special_tokens={}).encode
    text = (TEXT + " toWard") * 12000
    assert tokenizer.encode(text) == [rank + 1000 for rank in plain(text)]
    assert (tokenizer.size, tokenizer.eod_id, tokenizer.pad_id, tokenizer.bos_id) == (1261, 2, 4, 1)
    assert tokenizer.encode("</s><SPECIAL_7>") == [2, 7]
    assert min(ids_of(tokenizer, "</s>", special_strings="text")) >= 1000
    assert load_tokenizer(path, special_count=10, vocab_size=267).encode("llo") == [266, 121]


def test_tiktoken_encoding_and_rank_file(tmp_path, ranks, monkeypatch):
    import tiktoken

    encoding = tiktoken.Encoding("t", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 261})
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": encoding}.get)
    path = tmp_path / "t.tiktoken"
    path.write_text("".join(f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items()))
    from_file = load_tokenizer(path, pattern=r"\S+|\s", added_tokens=["<|endoftext|>"])
    for tokenizer in (load_tokenizer("cl100k_base"), load_tokenizer("tiktoken:cl100k_base"), from_file):
        assert (tokenizer.encode(TEXT), tokenizer.eod_id) == (encoding.encode(TEXT), 261)
    with pytest.raises(UsageError, match="cl100k_base"):
        load_tokenizer("tiktoken:cl100k")
    with pytest.raises(UsageError, match="pattern"):
        load_tokenizer(path)


def test_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (tmp_path / "sp.model").write_bytes(b"never read")
    with pytest.raises(UsageError, match=r"pip install .*\[sentencepiece\]"):
        load_tokenizer(tmp_path / "sp.model")


def test_ready_made_ids():
    tokenizer = load_tokenizer("ids", vocab_size=100, eod_token=7)
    encoded = tokenizer.encode_batch(pa.array(["1 2 99", "", " 3\n 04 "]))
    assert (encoded.ids.tolist(), encoded.offsets.tolist(), tokenizer.eod_id) == ([1, 2, 99, 3, 4], [0, 3, 3, 5], 7)
    for bad in ("100", "-1", "1.5", "one", "9" * 30, "٣"):
        with pytest.raises(RowError) as failure:
            tokenizer.encode_batch(pa.array(["1", "", f"2 {bad}"]))
        assert (failure.value.row, bad in str(failure.value.error)) == (2, True)


@pytest.mark.parametrize("file", ["tokenizer.json", "t.json", "vocab.txt", "t.model"])
@pytest.mark.parametrize("content", [b"", b"{", b"[1]", b"null", b"3", b'{"model": {}}', b'{"a": "b"}', b"\xff\xfe"])
def test_broken_file_is_named(tmp_path, file, content):
    if file == "t.model":
        pytest.importorskip("sentencepiece")
    (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=file):
        load_tokenizer(tmp_path / file)


def test_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    with pytest.raises(InputError, match=r"Did you mean .*tokenizer\.json"):
        load_tokenizer(tmp_path / "tokeniser.json")


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def load_in_new_process(names, **environment):
    code = f"""
import sys
from databundle import DataBundleError, load_tokenizer
for name in {names}:
    try:
        print(load_tokenizer(name).eod_id, "transformers" in sys.modules)
    except DataBundleError as error:
        print(type(error).__name__, error)
"""
    environment = {**os.environ, "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", **environment}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines()


def test_cached_tokenizers_need_no_hub_and_unknown_names_get_suggestions():
    load_tokenizer("20B"), load_tokenizer("bert-base-uncased")
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        assert load_in_new_process(["20B", "bert-base-uncased"], **hub) == ["0 False", "102 False"]
        assert server.requests == 0
        (unknown,) = load_in_new_process(["gtp2"], **hub)
        server.shutdown()
    assert unknown.startswith("UsageError Unknown tokenizer 'gtp2'")
    assert "Did you mean gpt2" in unknown


def test_hub_out_of_reach(tmp_path):
    (message,) = load_in_new_process(["20B"], HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert message.startswith("UnavailableError")
    assert "is not cached" in message


def test_token_vocabulary():
    vocab = TokenVocabulary(load_tokenizer("20B"), pad_id=0)
    assert (len(vocab), vocab.padding_idx, vocab.eod_id, vocab._word2idx) == (50277, 0, 0, None)
    assert (vocab["Ġthe"], vocab.to_word(253), "Ġthe" in vocab) == (253, "Ġthe", True)
    for copy in (pickle.loads(pickle.dumps(vocab)), TokenVocabulary.from_state(vocab.to_state())):
        assert (copy.tokenizer, copy.pad_id) == (vocab.tokenizer, 0)
    with pytest.raises(UsageError, match="cannot be changed"):
        vocab.add("new")
