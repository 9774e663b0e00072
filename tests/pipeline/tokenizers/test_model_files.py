"""Tokenizers as models ship them: with tokens listed beside them, in a maker's own format, or behind a gate."""

import base64
import hashlib
import http.server
import json
import threading

import pytest

from databundle.base.errors import DataBundleError, InputError, UsageError
from databundle.tokenizers import conversion, load_tokenizer
from databundle.tokenizers.huggingface import BYTE_LETTERS

TEXT = "a<x> b <y> ab<e><m>  <z>b<p> <img> <e> a"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
VOCAB = {token: number for number, token in enumerate([*BYTE_LETTERS.values(), "ab", "<e>", "<p>"])}
DEFINITION = conversion.definition_of(
    {"type": "BPE", "vocab": VOCAB, "merges": [["a", "b"]]}, ["<e>"], pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL
)
PIECES = [bytes([byte]) for byte in range(256)] + [b"ab", b"12", b"123", b"1234", b"cd"]


def write_model(folder, config, **others):
    files = {"tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<e>", **config}, **others}
    (folder / "tokenizer.json").write_text(DEFINITION)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("config", "others"),
    [
        ({"added_tokens_decoder": {"260": {"content": "<y>", "lstrip": True}, "259": {"content": "<x>"}}}, {}),
        ({"added_tokens_decoder": {"300": {"content": "<x>", "special": True, "rstrip": True}}}, {}),
        ({"added_tokens_decoder": {"259": {"content": "<x>"}}}, {"added_tokens": {"<y>": 260}}),
        ({"added_tokens_decoder": {"257": {"content": "<e>", "special": True, "rstrip": True, "lstrip": True}}}, {}),
        ({"added_tokens_decoder": {"257": {"content": "<e>", "special": False}}, "eos_token": "<p>"}, {}),
        ({"added_tokens_decoder": {"257": {"content": "<e>", "special": False}}}, {}),
        ({}, {"added_tokens": {"<y>": 260, "<x>": 259}}),
        ({"additional_special_tokens": ["<z>", "<x>"]}, {"added_tokens": {"<x>": 259}}),
        ({"pad_token": "<p>", "mask_token": "<m>", "bos_token": "<z>", "extra_special_tokens": ["<x>"]}, {}),
        ({"eos_token": {"__type": "AddedToken", "content": "<z>", "lstrip": True}, "image_token": "<img>"}, {}),
        ({"extra_special_tokens": {"image_token": "<img>"}}, {}),
        ({}, {"special_tokens_map": {"pad_token": {"content": "<m>"}, "additional_special_tokens": ["<y>"]}}),
    ],
)
def test_listed_tokens_are_those_of_auto_tokenizer(tmp_path, config, others):
    transformers = pytest.importorskip("transformers")
    auto = transformers.AutoTokenizer.from_pretrained(write_model(tmp_path, config, **others))
    specials = {token.content: number for number, token in auto.added_tokens_decoder.items() if token.special}
    for tokenizer in (load_tokenizer(tmp_path), load_tokenizer(tmp_path / "tokenizer.json")):
        assert tokenizer.encode(TEXT) == tokenizer.encode_batch([TEXT]).ids.tolist() == auto.encode(TEXT)
        assert (tokenizer.size, tokenizer.eod_id, tokenizer.pad_id) == (len(auto), auto.eos_token_id, auto.pad_token_id)
        assert tokenizer.special_tokens == specials


def test_tokens_listed_beside_a_vocabulary_and_its_merges(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps(VOCAB))
    (tmp_path / "merges.txt").write_text("a b\n")
    (tmp_path / "added_tokens.json").write_text('{"<x>": 259}')
    assert load_tokenizer(tmp_path).encode("ab<x>") == [256, 259]


def test_a_definition_that_lacks_no_listed_token_stays_as_it_is(tmp_path):
    write_model(tmp_path, {"added_tokens_decoder": {"257": {"content": "<e>", "special": True}}})
    assert load_tokenizer(tmp_path)._source == DEFINITION


@pytest.fixture
def rank_file(tmp_path):
    pytest.importorskip("tiktoken")
    path = tmp_path / "tokenizer.model"
    path.write_text("".join(f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES)))
    return path


def test_llama3s_file_gets_its_pattern_and_special_tokens(rank_file, monkeypatch):
    monkeypatch.setattr(conversion, "_LLAMA3_SHA256", hashlib.sha256(rank_file.read_bytes()).hexdigest(), raising=False)
    for tokenizer in (load_tokenizer(rank_file), load_tokenizer(rank_file.parent)):
        assert tokenizer.encode("ab1234<|eot_id|>") == [256, 258, ord("4"), 261 + 9]
        assert (tokenizer.size, tokenizer.bos_id, tokenizer.eod_id, tokenizer.pad_id) == (261 + 256, 261, 262, 265)


def test_another_model_file_of_ranks_is_named_for_what_it_is(rank_file):
    with pytest.raises(UsageError, match=r"tiktoken file.*tokenizer\.json.*pattern="):
        load_tokenizer(rank_file)
    with pytest.raises(InputError, match=r"tiktoken file.*no SentencePiece model"):
        load_tokenizer(rank_file, file_format="sentencepiece")
    assert load_tokenizer(rank_file, pattern=r"\S+|\s", added_tokens=["<e>"]).encode("1234<e>") == [259, 261]


@pytest.mark.parametrize(("listed", "pad"), [(None, 11), (["<unk>", "<s>", "</s>", "[INST]", "<pad>"], 4)])
def test_tekken(tmp_path, listed, pad):
    pytest.importorskip("tiktoken")
    content = {
        "config": {"pattern": r"\S+|\s", "default_vocab_size": 290, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(PIECES)],
        "special_tokens": listed and [{"rank": rank, "token_str": token} for rank, token in enumerate(listed)],
    }
    (path := tmp_path / "tekken.json").write_text(json.dumps(content))
    for tokenizer in (load_tokenizer(path), load_tokenizer(tmp_path)):
        assert tokenizer.encode("[INST]1234 cd") == [3, 289, 62, ord("c") + 30, ord("d") + 30]
        assert (tokenizer.size, tokenizer.bos_id, tokenizer.eod_id, tokenizer.pad_id) == (290, 1, 2, pad)
    with pytest.raises(UsageError, match="holds its own settings"):
        load_tokenizer(path, pattern="v2")


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, and answers all else with `server.refusal`."""

    def do_HEAD(self):
        self.server.requests += 1
        body = self.server.files.get(self.path.rpartition("/")[2], "").encode()
        status, code = (200, "") if body else self.server.refusal
        self.send_response(status)
        headers = {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = {}, 0
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("DATABUNDLE_CACHE", str(tmp_path / "ours"))
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("refusal", [(401, "GatedRepo"), (403, "GatedRepo"), (403, "")])
def test_a_gated_model_is_called_so(hub, refusal):
    hub.refusal = refusal
    with pytest.raises(DataBundleError, match=r"is gated.*hf auth login"):
        load_tokenizer("some/model")
    assert hub.requests


@pytest.mark.parametrize("refusal", [(404, "RepoNotFound"), (403, "")])
def test_neox_suggests_20b(hub, refusal):
    hub.refusal = refusal
    with pytest.raises(DataBundleError, match="Did you mean 20B"):
        load_tokenizer("neox")


@pytest.mark.parametrize("refusal", [(404, "EntryNotFound"), (404, ""), (403, "")])
@pytest.mark.parametrize(("others", "size"), [({}, 259), ({"added_tokens.json": '{"<x>": 259}'}, 260)])
def test_added_tokens_on_the_hub_are_asked_for_once(hub, refusal, others, size):
    hub.refusal, hub.files = refusal, {"tokenizer.json": DEFINITION, "tokenizer_config.json": "{}", **others}
    assert load_tokenizer("some/model").size == size
    hub.requests = 0
    assert (load_tokenizer("some/model").size, hub.requests) == (size, 0)


def test_a_built_in_name_is_one_run_in_any_case(cli, corpus):
    command = ["preprocess", "--input", corpus(3)[0], "--tokenizer"]
    assert [cli(*command, name).status for name in ("20b", "20B")] == [0, 0]
    assert [load_tokenizer(name).name for name in ("20b", "GPT2", "Byte")] == ["20B", "gpt2", "byte"]
