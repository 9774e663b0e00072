"""Commands written for the two preprocess_data.py scripts. The expected files are built here, from the layout alone."""

import base64
import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
from itertools import accumulate
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.base.errors import InputError
from databundle.pipes.split_sentences import SplitSentences

BOS, END, A, B, C, BREAK = 1, 2, 3, 4, 5, 6
MEGATRON = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model plain.json --workers 1"
NEOX = "--tokenizer-type HFTokenizer --vocab-file plain.json"
GPT2 = "--tokenizer-type GPT2BPETokenizer --vocab-file gpt2-vocab.json --merge-file gpt2-merges.txt"
NULL = "--tokenizer-type NullTokenizer --vocab-size 100 --workers 1"
BERT = "--vocab-file bert.txt --workers 1 --tokenizer-type BertWordPiece"
PIECES = "--tokenizer-model pieces.model --workers 1 --tokenizer-type"
TIK = "--tokenizer-type TikTokenizer --tokenizer-model tik.json --workers 1"
both = pytest.mark.parametrize("script", [MEGATRON, NEOX], ids=["megatron", "neox"])


def assert_pair(documents, name="out_text_document", kind="H"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    ids, lengths = [each for sequence in sequences for each in sequence], list(map(len, sequences))
    starts = [struct.calcsize(kind) * start for start in accumulate([0, *lengths[:-1]])]
    index = [0, *accumulate(map(len, documents))]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"H": 8, "i": 4}[kind], len(lengths), len(index))
    tables = struct.pack(f"<{len(lengths)}i{len(starts)}q{len(index)}q", *lengths, *starts, *index)
    assert [each for (each,) in struct.iter_unpack(f"<{kind}", Path(f"{name}.bin").read_bytes())] == ids
    assert Path(f"{name}.idx").read_bytes() == header + tables


def lines(*texts):
    return "".join(json.dumps(text if isinstance(text, dict) else {"text": text}) + "\n" for text in texts)


def save_letters(path, *, bos=False, end="<|endoftext|>"):
    """A tokenizer for a, b, c and a blank line, which gives no token for a space."""
    vocab = {"?": 0, "<s>": BOS, end: END, "a": A, "b": B, "c": C, "\n\n": BREAK}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    splits = tokenizers.pre_tokenizers
    made.pre_tokenizer = splits.Sequence([splits.Split(" ", "removed"), splits.Split("\n\n", "isolated")])
    made.add_special_tokens(["<s>", end])
    if bos:
        made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    made.save(path)
    return made


@pytest.fixture(scope="module")
def piece_models():
    def train(**settings):
        model, text = io.BytesIO(), iter(["the cat sat on the mat", "a dog and a cat </s> <X>"] * 9)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=text, model_writer=model, vocab_size=30, model_type="bpe", minloglevel=2, **settings
        )
        return model.getvalue()

    return {"pieces.model": train(), "neox.model": train(control_symbols=["<|endoftext|>"], remove_extra_whitespaces=0)}


def pieces(text, model="pieces.model"):
    return sentencepiece.SentencePieceProcessor(model_file=model).encode(text)


@pytest.fixture
def run(cli, piece_models):
    """Runs a command on some texts, in a folder with a small tokenizer of each kind."""
    save_letters("plain.json")
    save_letters("bos.json", bos=True)
    vocab = ["a", "b", "c", "Ċ", "Ġ", "ab", *"<|>endoftxs", "<s>", "<|endoftext|>"]
    Path("gpt2-vocab.json").write_text(json.dumps({token: number for number, token in enumerate(vocab)}))
    Path("gpt2-merges.txt").write_text("#version: 0.2\na b\n")
    Path("bert.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\nCat\n##s\n")
    ranks = enumerate([bytes([byte]) for byte in range(256)] + [b"aB", b"cd"])
    entries = [{"rank": n, "token_bytes": base64.b64encode(piece).decode(), "token_str": None} for n, piece in ranks]
    Path("tik.json").write_text(json.dumps(entries))
    for name, model in piece_models.items():
        Path(name).write_bytes(model)

    def run(flags, *texts, input="in.jsonl", status=0):
        if texts:
            Path(input).write_text(lines(*texts))
        outcome = cli("preprocess", "--input", input, "--output-prefix", "out", *flags.split())
        assert outcome.status == status, outcome.err
        assert not (status and [*Path().glob("out*.idx"), *Path().glob("out*.bin")])
        return outcome.err

    return run


def test_the_expected_files_have_the_layout_of_the_known_example(run):
    run(NULL, "1 2 3", "4 5")
    assert Path("out_text_document.bin").read_bytes() == bytes.fromhex("01000200030004000500")
    assert Path("out_text_document.idx").stat().st_size == 82
    assert_pair([[[1, 2, 3]], [[4, 5]]])


def test_the_script_itself_takes_the_command(run):
    Path("in.jsonl").write_text(lines("a b"))
    script = Path(__file__).parents[2] / "scripts" / "preprocess.py"
    command = "--input in.jsonl --output-prefix out --tokenizer-type HFTokenizer --vocab plain.json --append-eod"
    subprocess.run([sys.executable, script, *command.split()], check=True)
    assert_pair([[[A, B, END]]])


# Where the scripts differ, case by case.


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.txt", "in", "in.data"])
def test_megatron_reads_json_lines_under_any_name(run, name):
    run(MEGATRON, "a b", "c", input=name)
    assert_pair([[[A, B]], [[C]]])


def test_neox_reads_files_and_folders_in_the_order_given(run):
    Path("folder/deeper").mkdir(parents=True)
    Path("folder/train.txt").write_bytes(b"b\r\n\r\nb")
    Path("folder/test.jsonl").write_text('"a a"\n')
    Path("folder/other.json").write_text(lines("c c c"))
    Path("folder/deeper/more.txt").write_text("c c c")
    Path("z.jsonl").write_text(lines("c"))
    run(NEOX, input="z.jsonl,folder")
    assert_pair([[[C]], [[A, A]], [[B, BREAK, B]]])


def test_neox_takes_each_zip_member_whole(run):
    with zipfile.ZipFile("in.zip", "w") as archive:
        for name, text in {"z.jsonl": '{"text": "a"}\r\n', "folder/": "", "a": "b"}.items():
            archive.writestr(name, text)
    run("--tokenizer-type CharLevelTokenizer", input="in.zip")
    assert_pair([[list(b'{"text": "a"}\r\n')], [list(b"b")]])


@pytest.mark.parametrize(
    ("flags", "empty", "expected"),
    [
        (MEGATRON, [""], [[[A]], [], [[B]]]),
        (f"{MEGATRON} --append-eod", ["", []], [[[A, END]], [], [], [[B, END]]]),
        (f"{MEGATRON} --tokenizer-model bos.json", [""], [[[BOS, A]], [[BOS]], [[BOS, B]]]),
        (f"{MEGATRON} --tokenizer-model bos.json --append-eod", [""], [[[BOS, A, END]], [[BOS, END]], [[BOS, B, END]]]),
        (f"{NEOX} --append-eod", ["", None, []], [[[A, END]], [[B, END]]]),
        (f"{NEOX} --vocab-file bos.json", ["", None, []], [[[BOS, A]], [[BOS, B]]]),
    ],
)
def test_empty_string(run, flags, empty, expected):
    run(flags, "a", *empty, "b")
    assert_pair(expected)


@both
@pytest.mark.parametrize("end", [[], [END]])
def test_text_without_tokens_repeats_the_index_entry(run, script, end):
    run(script + " --append-eod" * len(end), " ", "a", "  ", "b", " ")
    assert_pair([[], [[A, *end]], [], [[B, *end]], []])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (MEGATRON, [[A, B], [C, END]]),
        (f"{MEGATRON} --tokenizer-model bos.json", [[BOS, A, B], [BOS], [BOS, C], [BOS, END]]),
        (NEOX, [[A, B, BREAK, BREAK, C, BREAK, END]]),
        (f"{NEOX} --vocab-file bos.json", [[BOS, A, B, BREAK, BREAK, C, BREAK, END]]),
    ],
)
def test_list_of_strings(run, flags, expected):
    run(f"{flags} --append-eod", ["a b", "", "c", " "])
    assert_pair([expected])


@pytest.mark.parametrize(
    ("flags", "titles"),
    [(f"{MEGATRON} --json-keys", [[[C]], []]), (f"{NEOX} --jsonl-keys", [[[C]], [[]]])],
    ids=["megatron", "neox"],
)
def test_several_keys_each_get_their_own_pair(run, flags, titles):
    run(f"{flags} text title", {"text": "a", "title": "c"}, {"text": "b b", "title": ""})
    assert_pair([[[A]], [[B, B]]])
    assert_pair(titles, "out_title_document")
    assert len([path for path in Path().glob("out*") if path.is_file()]) == 4


def test_a_key_named_like_the_other_ending_keeps_its_own(run):
    run(f"{MEGATRON} --json-keys first_sentence", {"first_sentence": "a"})
    assert_pair([[[A]]], "out_first_sentence_document")


@both
def test_eod_is_added_even_after_an_eod(run, script):
    assert "no EOD" not in run(f"{script} --append-eod", "a<|endoftext|>", "b")
    assert_pair([[[A, END, END]], [[B, END]]])


@both
def test_no_eod_unless_asked_and_the_run_says_so(run, script):
    assert "no EOD" in run(script, "a")
    assert_pair([[[A]]])


@both
@pytest.mark.parametrize("line", ['{"other": "a"}', '{"text": "a"'])
def test_missing_key_or_bad_json_stops_the_run(run, script, line):
    Path("in.jsonl").write_text(lines("a") + line + "\n")
    assert "in.jsonl, line 2" in run(script, status=1)


@both
def test_a_blank_line_and_a_byte_order_mark_are_passed_over(run, script):
    Path("in.jsonl").write_text(lines("a") + "\n" + lines("b"), encoding="utf-8-sig")
    run(script)
    assert_pair([[[A]], [[B]]])


# Tokenizer types.

SPELLED_END = [6, 7, 9, 10, 11, 12, 13, 14, 9, 15, 14, 7, 8]  # <|endoftext|>, letter by letter.
TIK_A, TIK_B = 1000 + ord("a"), 1000 + ord("B")


@pytest.mark.parametrize(
    ("flags", "text", "expected"),
    [
        (f"{NEOX} --vocab-file bos.json", "a<s>", [BOS, A, BOS, END]),
        (GPT2, "ab c<|endoftext|>", [5, 4, 2, 18, 18]),
        (GPT2, "<s>", [6, 16, 8, 18]),
        (f"{GPT2} --workers 1", "ab c<|endoftext|>", [5, 4, 2, 18, 18]),
        (f"{GPT2} --legacy-tokenizer", "<|endoftext|>", [*SPELLED_END, 18]),
        (f"{GPT2} --tokenizer-special-tokens <X>", "a<X>", [0, 19, 18]),
        ("--tokenizer-type GPT2BPETokenizer --workers 1", "Hello world", [15496, 995, 50256]),
        ("--tokenizer-type HFGPT2Tokenizer --vocab-file gpt2", "Hello<|padding|>", [15496, 50257, 50256]),
        (
            "--tokenizer-type HFTokenizer --vocab-file 20B",
            "中国\ngood job一个人去哪里",
            [13609, 23197, 187, 12311, 2628, 27896, 13484, 44781, 20833, 105, 42013, 0],
        ),
        ("--tokenizer-type CharLevelTokenizer", "é\n", [195, 169, 10, 0]),
        (f"{MEGATRON} --tokenizer-model bos.json --tokenizer-hf-no-include-special-tokens", "a", [A, END]),
        (f"{MEGATRON} --tokenizer-model bos.json --tokenizer-hf-include-special-tokens", "a", [BOS, A, END]),
        (f"{MEGATRON} --tokenizer-model bos.json --legacy-tokenizer", "a", [BOS, A, END]),
        (f"{MEGATRON} --tokenizer-special-tokens <X> <Y>", "a<Y>", [A, 8, END]),
        (f"{BERT}LowerCase", "Cats [MASK]", [2, 5, 7, 4, 3, 3]),
        (f"{BERT}LowerCase --tokenizer-hf-no-include-special-tokens", "Cat", [5, 3]),
        (f"{BERT}Case", "Cats <extra_id_0><extra_id_99>", [2, 6, 7, 8, 107, 3, 3]),
        ("--tokenizer-type BertWordPieceLowerCase --workers 1", "Hello", [101, 7592, 102, 102]),
        (TIK, "aBcd<s>", [TIK_A, TIK_B, 1257, 1, 2]),
        (f"{TIK} --tiktoken-pattern v1", "aBcd", [1256, 1257, 2]),
        (f"{TIK} --tiktoken-pattern v1 --vocab-size 1257", "aBcd", [1256, 1099, 1100, 2]),
        (f"{TIK} --tiktoken-num-special-tokens 10", "a<SPECIAL_9>", [107, 9, 2]),
        (f"{TIK} --tokenizer-special-tokens </s> <s> <unk> <mask> <pad> <cls> <sep> <X>", "<X>", [7, 0]),
        (f"{TIK} --tiktoken-special-tokens <unk> <s> </s> <X>", "<X>", [3, 2]),
        (f"{TIK} --legacy-tokenizer", "<s>", [1060, 1115, 1062, 2]),
        (NULL, "7 0 98", [7, 0, 98, 99]),
        (f"{NULL} --null-tokenizer-eod-id 0 --null-tokenizer-pad-id -1", "7", [7, 0]),
        (f"{NULL} --null-tokenizer-pad-id 5 --max-length 4 --pad", "7", [7, 99, 5, 5]),
        (f"{NULL} --legacy-tokenizer", "7", [7, 100]),
    ],
)
def test_tokenizer_type(run, flags, text, expected):
    run(f"{flags} --append-eod", text)
    assert_pair([[expected]])


def test_the_character_tokenizer_has_512_ids(run):
    flags = "--tokenizer-type CharLevelTokenizer --append-eod --eod-token"
    assert "0 to 511" in run(f"{flags} 512", "a", status=2)
    run(f"{flags} 511")
    assert_pair([[[97, 511]]])


@pytest.mark.parametrize(("size", "kind"), [(65499, "H"), (65500, "i")])
def test_the_unpadded_size_decides_the_dtype(run, size, kind):
    run(f"{NULL} --vocab-size {size} --padded-vocab-size 65536", "7")
    assert_pair([[[7]]], kind=kind)


@pytest.mark.parametrize("kind", ["SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_megatron_sentencepiece_adds_and_matches_nothing(run, kind):
    run(f"{PIECES} {kind} --append-eod", "the cat </s>")
    assert 2 not in pieces("the cat </s>")
    assert_pair([[[*pieces("the cat </s>"), 2]]])


def test_megatron_sentencepiece_matches_the_listed_tokens(run):
    run(f"{PIECES} Llama2Tokenizer --tokenizer-sentencepiece-legacy --tokenizer-special-tokens <X> </s>", "cat<X></s>")
    assert_pair([[[*pieces("cat"), 30, 2]]])


def test_the_legacy_llama_tokenizer_starts_with_bos(run):
    run(f"{PIECES} Llama2Tokenizer --legacy-tokenizer", "cat")
    assert_pair([[[1, *pieces("cat")]]])


@pytest.mark.parametrize("spelling", ["no", "disable"])
def test_extra_spaces_are_kept_by_a_model_that_keeps_them(run, spelling):
    flag = f"--{spelling}-tokenizer-sentencepiece-ignore-extra-whitespaces"
    assert "removes extra spaces" in run(f"{PIECES} Llama2Tokenizer {flag}", "a  cat", status=2)
    run(f"{PIECES} Llama2Tokenizer --tokenizer-model neox.model {flag}")
    assert_pair([[pieces("a  cat", "neox.model")]])


@pytest.mark.parametrize(("model", "end"), [("neox.model", 3), ("pieces.model", 0)])
def test_neox_sentencepiece_ends_with_its_piece_or_the_unknown_id(run, model, end):
    told = run(f"--tokenizer-type SPMTokenizer --vocab-file {model} --append-eod", "cat </s>")
    assert_pair([[[*pieces("cat </s>", model), end]]])
    assert ("unknown token" in told) == (end == 0)


def test_neox_tiktoken_refuses_special_strings(run, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    settings = {"name": "tiny", "pat_str": r"\w+|\W", "mergeable_ranks": ranks}
    encoding = tiktoken.Encoding(**settings, special_tokens={"<|endoftext|>": 257})
    monkeypatch.setattr(tiktoken, "list_encoding_names", lambda: ["tiny"])
    monkeypatch.setattr(tiktoken, "get_encoding", {"tiny": encoding}.get)
    flags = "--tokenizer-type TiktokenTokenizer --vocab-file tiny --append-eod"
    assert "line 2" in run(flags, "ab", "<|endoftext|>", status=1)
    run(flags, "ab c")
    assert_pair([[[256, 32, 99, 257]]])


@pytest.mark.parametrize(("direction", "kept"), [("right", [A, B]), ("left", [B, C])])
def test_neox_applies_the_truncation_stored_in_the_file(run, direction, kept):
    made = save_letters("plain.json", bos=True)
    made.enable_truncation(3, direction=direction)
    made.save("plain.json")
    assert made.encode("a b c").ids == [BOS, *kept]
    assert "cuts each document to 3" in run(f"{NEOX} --append-eod", "a b c", "a")
    assert_pair([[[BOS, *kept, END]], [[BOS, A, END]]])


def test_neox_refuses_the_padding_stored_in_the_file(run):
    made = save_letters("plain.json")
    made.enable_padding(length=8)
    made.save("plain.json")
    assert "padding" in run(NEOX, "a", status=2)


def test_neox_takes_no_other_token_for_its_eod(run):
    save_letters("plain.json", end="</s>")
    assert "--eod-token" in run(f"{NEOX} --append-eod", "a", status=2)
    run(f"{NEOX} --append-eod --eod-token </s>")
    assert_pair([[[A, END]]])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_hub_model_gives_the_ids_of_auto_tokenizer(run, name):
    from transformers import AutoTokenizer

    theirs, texts = AutoTokenizer.from_pretrained(name), ["In  1984, ﬁ ½\t<|endoftext|> </s> [SEP]<X>", "二"]
    texts += ["-" * length for length in range(5, 90)]  # Ties, which the last bit of a score decides.
    theirs.add_tokens(["<X>"], special_tokens=True)
    added = "--tokenizer-special-tokens <X>"
    end = theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id
    told = run(f"{MEGATRON} --tokenizer-model {name} --append-eod --trust-remote-code {added}", *texts)
    assert_pair([[[*theirs(text).input_ids, end]] for text in texts])
    assert ("0.15 and 0.16" in told) == bool(theirs("").input_ids)


def test_the_code_of_a_model_is_never_run(run):
    Path("model").mkdir()
    save_letters("model/tokenizer.json")
    Path("model/own.py").write_text("open('ran', 'w')")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    Path("model/tokenizer_config.json").write_text(json.dumps(config))
    assert "never run" in run(f"{MEGATRON} --tokenizer-model model --trust-remote-code", "a", status=2)
    assert not Path("ran").exists()


# Which script a command was written for, and its flags.


@pytest.mark.parametrize(
    ("flags", "name", "script", "reason"),
    [
        ("--workers 1", "in.jsonl", "Megatron-LM", "fits both"),
        ("--json-keys text", "in.jsonl", "Megatron-LM", "--json-keys"),
        ("--workers 1 --partitions 1 --ftfy", "in.jsonl", "Megatron-LM", "--partitions"),
        ("--dataset-impl mmap --vocab gpt2-vocab.json", "in.json", "Megatron-LM", ".json"),
        ("--workers 1 --jsonl-keys text", "in.jsonl", "GPT-NeoX", "--jsonl-keys"),
        ("--workers 1 --jsonl=text", "in.jsonl", "GPT-NeoX", "--jsonl"),
        ("--workers 1 --json text --num-docs 3", "in.jsonl", "GPT-NeoX", "--num-docs"),
        ("--workers 1 --ftfy", "in.jsonl", "GPT-NeoX", "--ftfy"),
        ("--workers 1 --dataset-impl mmap", "in.jsonl", "GPT-NeoX", "--dataset-impl"),
        ("", "in.jsonl", "GPT-NeoX", "requires --workers"),
        ("--workers 1", "in.jsonl,empty.txt", "GPT-NeoX", "only one file"),
        ("--workers 1", "folder", "GPT-NeoX", "only one file"),
        ("--workers 1 --compat neox", "in.jsonl", "GPT-NeoX", None),
        ("--jsonl-keys text --compat megatron", "in.jsonl", "Megatron-LM", None),
    ],
)
def test_the_script_is_told_from_the_command(run, flags, name, script, reason):
    Path("folder").mkdir()
    Path("empty.txt").touch()
    for path in ("in.jsonl", "in.json", "folder/in.jsonl"):
        Path(path).write_text(lines(["a", "b"], ""))
    told = run(f"{GPT2} {flags}", input=name)
    assert_pair([[[0], [1]], []] if script == "Megatron-LM" else [[[0, 3, 3, 1]]])
    said = [line for line in told.splitlines() if line.startswith(f"Following the rules of {script}")]
    assert reason in said[0] if reason else not said


def test_compat_gives_a_scripts_rules_to_any_tokenizer(run):
    run("--compat megatron --tokenizer plain.json", "a", "")
    assert_pair([[[A]], []])


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer HFTokenizer --vocab plain.json --append --work 1 --num 2 --log 5 --data mmap --f --json text",
        "--tok=HFTokenizer --v=plain.json --a --o=out",
        "--tokenizer-t HuggingFaceTokenizer --tokenizer-mo plain.json --workers 1 --app --max 5 --padd 8 --json text",
    ],
)
def test_short_forms_mean_what_they_mean_to_the_scripts(run, flags):
    run(flags, "a")
    assert_pair([[[A, END]]])


def test_split_is_ours_with_a_value_and_megatrons_without(run):
    run(f"{MEGATRON} --split --append-eod", "a")
    assert_pair([[[A, END]]], "out_text_sentence")
    run(f"{NULL} --split 1,1,0 --overwrite", *map(str, range(40)))
    assert {path.name for path in Path().glob("out_*_text_document.bin")} == {
        "out_train_text_document.bin",
        "out_valid_text_document.bin",
    }


def test_neox_repairs_text_before_tokenizing(run):
    run("--tokenizer-type CharLevelTokenizer --ftfy", "cafÃ©", "\0")
    assert_pair([[list("café".encode())]])


@pytest.mark.parametrize(
    "flag",
    [
        "--log-interval 10", "--num-docs 1", "--chunk-size 25", "--find-optimal-num-workers", "--workers-to-check 4 8",
        "--max-documents 1", "--use-gigatoken", "--padded-vocab-size 128", "--no-pad-vocab-size",
        "--disable-pad-vocab-size", "--vocab-extra-ids 100", "--chat-template x", "--partitions 1",
        "--keep-sequential-samples", "--lang german", "--keep-newlines", "--vocab-size 70000", "--merge-file none",
        "--tokenizer-hf-use-fast", "--tokenizer-hf-no-use-fast", "--trust-remote-code", "--tiktoken-pattern v1",
    ],
)  # fmt: skip
def test_a_flag_without_effect_is_accepted_with_a_notice(run, flag):
    assert flag.split()[0].replace("disable", "no") in run(f"{MEGATRON} {flag}", "a b", "c")
    assert_pair([[[A, B]], [[C]]])


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (f"{NEOX} --dataset-impl lazy", "Use mmap"),
        (f"{NEOX} --dataset-impl cached", "Use mmap"),
        (f"{NEOX} --tokenizer gpt2", "not both"),
        (f"{NEOX} --eod-token a", "needs --append-eod"),
        (f"{NEOX} --input in.jsonl", "last --input"),
        (f"{NEOX} --vocab-file pieces.model", "needs a tokenizer.json"),
        (f"{MEGATRON} --tokenizer-metadata meta.json", "--tokenizer-metadata"),
        (f"{MEGATRON} --pad 128", "--padded-vocab-size"),
        (f"{MEGATRON} --partitions 0", "1 or more"),
        (f"{MEGATRON} --split-sentences --lang klingon", "german"),
        (f"{MEGATRON} --tokenizer-hf-include-special-tokens --tokenizer-hf-no-include-special-tokens", "not both"),
        (f"{MEGATRON} --tokenizer-model pieces.model --tokenizer-hf-no-use-fast", "other ids"),
        (f"{PIECES} Llama2Tokenizer --tokenizer-special-tokens <X>", "--tokenizer-sentencepiece-legacy"),
        (f"{PIECES} SentencePieceTokenizer --legacy-tokenizer", "cannot be honoured"),
        (f"{BERT}Case --legacy-tokenizer", "cannot be honoured"),
        ("--tokenizer-type GPT2BPETokenizer --merge-file gpt2-merges.txt", "both --vocab-file and --merge-file"),
        ("--tokenizer-type HFTokenizer", "needs --vocab-file"),
        ("--tokenizer-type HuggingFaceTokenizer", "needs --tokenizer-model"),
        ("--tokenizer-type NullTokenizer", "needs --vocab-size"),
        ("--tokenizer-type MultimodalTokenizer", "not supported"),
        ("--tokenizer-type NullMultimodalTokenizer", "not supported"),
        ("--tokenizer-type SFTTokenizer", "not supported"),
        ("--tokenizer-type Other", "invalid choice"),
        ("--tokenizer-model plain.json", "needs --tokenizer-type"),
        ("--tokenizer plain.json --vocab-file plain.json", "needs --tokenizer-type"),
        ("--tokenizer plain.json --tokenizer-hf-no-include-special-tokens", "needs --tokenizer-type"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, flags, told):
    assert told in run(flags, "a", status=2)


@pytest.mark.parametrize("flags", [NULL, "--split-sentences", "--partitions 2"])
def test_flags_for_text_are_refused_on_shards(run, flags):
    run(f"{NULL} --output-prefix first", "1", "2")
    assert "tokenized already" in run(flags, input="first", status=2)


def test_without_a_type_our_own_rules_hold(run):
    assert "--log-interval" in run("--tokenizer plain.json --log-interval 5 --dataset-impl mmap", "a", "")
    assert_pair([[[A, END]]])


def test_the_flags_stay_out_of_the_first_screen_of_help(cli):
    shown = cli("preprocess", "--help").out
    assert "--tokenizer-type" in shown
    assert "--tokenizer-type" not in "\n".join(shown.splitlines()[:60])
    assert "--vocab-file" not in shown


# --partitions


@pytest.mark.parametrize("hands", [pytest.param(2, marks=pytest.mark.slow), 3, 2000])
def test_partitions_deal_the_documents_in_turn(run, cli, small_batches, monkeypatch, hands):
    documents = [[[number % 99, number // 99]] * (number % 7 % 3) for number in range(1000)]
    texts = [[" ".join(map(str, sequence)) for sequence in document] for document in documents]
    rows = [{"text": text, "n": str(number % 99)} for number, text in enumerate(texts)]
    run(f"{NULL} --workers 2 --partitions {hands} --json-keys text n", *rows)
    order = [number for hand in range(hands) for number in range(hand, 1000, hands)]
    assert_pair([documents[number] for number in order])
    assert_pair([[[number % 99]] for number in order], "out_n_document")
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    assert cli("verify", "out", "--source").status == 0


@pytest.mark.parametrize(("flag", "order"), [("", [0, 2, 4, 1, 3]), ("--keep-sequential-samples", range(5))])
def test_partitions_take_a_glob_of_gzip_files(run, flag, order):
    Path("a.gz").write_bytes(gzip.compress(lines("0", "1", "2").encode()))
    Path("b.gz").write_bytes(gzip.compress(lines("3", "4").encode()))
    run(f"{NULL} --workers 2 --partitions 2 {flag}", input="*.gz")
    assert_pair([[[number]] for number in order])


def test_another_order_is_not_taken_for_finished_output(run, cli):
    run(NULL, "0", "1", "2")
    outcome = cli("preprocess", "--input", "in.jsonl", "--output-prefix", "out", *NULL.split(), "--partitions", 2)
    assert outcome.status
    assert "--overwrite" in outcome.err


# --split-sentences


@pytest.mark.parametrize(
    ("flags", "text", "sentences"),
    [
        ("", "Dr. Lee left.  Why?\n\nRain.\n", ["Dr. Lee left.", "Why?", "Rain."]),
        ("--keep-newlines", "Dr. Lee left.  Why?\n\nRain.\n", ["Dr. Lee left.  ", "Why?\n\n", "Rain.\n"]),
        ("--lang german", "Am 3. Oktober kam er. Gut.", ["Am 3. Oktober kam er.", "Gut."]),
        ("--lang zh --workers 2", "你好。再见。", ["你好。", "再见。"]),
        ("", ["One day. Two days.", "Three"], ["One day.", "Two days.", "Three"]),
    ],
)
def test_each_sentence_is_a_sequence(run, cli, flags, text, sentences):
    told = run(f"{MEGATRON} --tokenizer-model byte --append-eod --split-sentences {flags}", text, "")
    *others, last = (list(sentence.encode()) for sentence in sentences)
    assert_pair([[*others, [*last, 256]], []], "out_text_sentence")
    assert "punkt" in told
    assert cli("verify", "out", "--source").status == 0


def test_sentences_need_no_type(run):
    run("--tokenizer byte --split-sentences", "Go on. Stop.", " ")
    assert_pair([[list(b"Go on."), [*b"Stop.", 256]]], "out_text_sentence")


def test_a_missing_splitter_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencex", None)
    assert "[sentences]" in run(f"{MEGATRON} --split-sentences", "a", status=2)


def split(texts, **options):
    bundle = SplitSentences(num_proc=1, **options).process(DataBundle(datasets={"train": DataSet({"text": texts})}))
    return list(bundle.get_dataset("train")["text"])


AWKWARD = [*".!?\"'() \n\r\t\0\x1c\x85\xa0\u2028\u3000。é你😀“”…", "Dr", "The", " A", ". ", "\n\n", "\r\n"]


@given(st.lists(st.lists(st.sampled_from(AWKWARD), max_size=20).map("".join), min_size=1, max_size=30))
@example([" A\xa0. b", "Title\n\n    indented"])
def test_splitting_loses_nothing_but_white_space_after_sentences(texts):
    kept = split(texts, keep_whitespace=True)
    assert ["".join(sentences) for sentences in kept] == texts
    assert split(texts) == [[each.rstrip() for each in sentences if each.strip()] for sentences in kept]


def test_only_text_is_split():
    assert split(["Go on. Stop.", None]) == [["Go on.", "Stop."], None]
    with pytest.raises(InputError, match="must hold text"):
        split([1, 2])
