"""WET, MediaWiki, wikiextractor and source code."""

import bz2
import gzip
import json
import zipfile
from collections import Counter
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundleError, verify, write_megatron
from databundle.loaders import load
from databundle.loaders.formats import code, mediawiki, wet
from databundle.pipes import AppendEOD, Tokenize
from databundle.recipe.recipe import recipe_of, set_recipe
from databundle.recipe.steps import Stage

HEAD = '<mediawiki><siteinfo><namespace key="0" /><namespace key="1">Diskussion</namespace></siteinfo>\n'


def page(title, *texts, tags="<ns>0</ns>"):
    revisions = "".join(f'<revision><text xml:space="preserve">{text}</text></revision>\n' for text in texts)
    return f"<page>\n<title>{title}</title>{tags}\n{revisions}</page>\n"


def dump(*pages):
    return HEAD + "".join(pages) + "</mediawiki>\n"


def record(body, kind="conversion", url="https://example.org/"):
    body = body.encode() if isinstance(body, str) else body
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body + b"\r\n\r\n"


def doc(title, text):
    return f'<doc id="1" url="https://example.org/1" title="{title}">\n{text}\n\n</doc>\n'


def counts(reading):
    return {what: n for (_, what), n in sum((batch.counts for batch in reading.batches), Counter()).items()}


def test_a_dump_gives_its_articles_and_counts_the_rest(read, write, any_batches):
    pages = [
        page("R &amp; D", "first", "second", "&lt;page&gt; &amp;amp; &#233;&quot;"),
        page("Alias", "#WEITERLEITUNG [[A]]", tags='<ns>0</ns><redirect title="A" />'),
        page("Vorlage:A", "x", tags="<ns>10</ns>"),
        page("Diskussion:A", "x", tags=""),
        page("Old alias", "#redirect: [[A]]", tags=""),
        page("Alien: Covenant", "A film.", tags=""),
    ]
    found = read(write("a.xml.bz2", bz2.compress(dump(*pages).encode())), format="mediawiki", columns="title")
    assert found.texts == ['<page> &amp; é"', "A film."]
    assert (found["title"], found.lines) == (["R & D", "Alien: Covenant"], [1, 6])
    wanted = {mediawiki.REDIRECTS: 2, mediawiki.OTHER_NAMESPACES: 2, mediawiki.OLD_REVISIONS: 2}
    assert wanted.items() <= counts(found).items()


def test_a_dump_cut_off_anywhere_loses_only_its_last_page(read, write, caplog):
    whole, last = HEAD + page("A", "kept"), page("B", "déjà vu").encode()
    for size in range(1, len(last) - 1, 5):
        caplog.clear()
        found = read(write("a.xml", whole.encode() + last[:size]), format="mediawiki")
        assert (found.texts, counts(found)[mediawiki.CUT_OFF]) == (["kept"], 1)
        assert "page 2 is cut off" in caplog.text


def test_bad_pages_cost_no_others_and_entities_are_never_expanded(read, write, any_batches):
    pages = [page("A", "&big;"), page("B", "good"), page("C", "a <b>tag</b>"), page("D", "x").replace("<page>", "")]
    path = write("a.xml", '<!DOCTYPE mediawiki [<!ENTITY big "boom">]>' + dump(*pages))
    found = read(path, format="mediawiki", on_error="skip")
    assert (found.texts, found.reasons) == (["good"], [(1, "bad XML"), (3, "bad XML"), (4, "bad XML")])
    with pytest.raises(DataBundleError, match="page 1: Bad XML"):
        read(path, format="mediawiki")
    with pytest.raises(DataBundleError, match="not a MediaWiki dump"):
        read(write("index.txt", "600:10:A\n"), format="mediawiki")


def test_the_limit_is_on_a_revision_not_on_a_history(read, write, monkeypatch, small_batches):
    monkeypatch.setattr("databundle.loaders.limits.MAX_RECORD_BYTES", 2000)
    found = read(write("a.xml", dump(page("A", *map(str, range(500))))), format="mediawiki")
    assert (found.texts, counts(found)[mediawiki.OLD_REVISIONS]) == (["499"], 499)
    with pytest.raises(DataBundleError, match="page 1: a record is larger"):
        read(write("b.xml", dump(page("A", "x" * 3000))), format="mediawiki")
    with pytest.raises(DataBundleError, match="record 1: a record is larger"):
        read(write("a.wet", record("x" * 3000)))


TEXTS = st.lists(st.sampled_from([*"a é中\n\r&\"'", "</page>", "<ns>1</ns>", "<redirect />", "<revision>"])).map(
    "".join
)


@given(
    st.lists(st.tuples(st.lists(TEXTS, min_size=1), st.sampled_from([0, 0, 4, 100]), st.booleans())),
    st.integers(5, 400),
)
def test_a_dump_is_read_as_one_parse_of_it_would(read, tmp_path_factory, pages, size):
    xml = dump(
        *(page("T", *map(escape, texts), tags=f"<ns>{ns}</ns>" + "<redirect/>" * alias) for texts, ns, alias in pages)
    )
    (path := tmp_path_factory.mktemp("dump") / "a.xml").write_bytes(xml.encode())
    articles = [
        p for p in ElementTree.fromstring(xml).iter("page") if p.findtext("ns") == "0" and p.find("redirect") is None
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATABUNDLE_BATCH_BYTES", str(size))
        assert read(path, format="mediawiki").texts == [p.findall("revision")[-1].findtext("text") for p in articles]


@pytest.mark.parametrize("tags", ["<ns>0</ns>", "<ns>1</ns>"])
def test_a_page_that_runs_into_the_next_is_a_bad_record(read, write, tags):
    path = write("a.xml", dump(page("A", "x", tags=tags).replace("</page>", ""), page("B", "y"), page("C", "z")))
    found = read(path, format="mediawiki", on_error="skip")
    assert (found.texts, found.reasons) == (["z"], [(1, "bad XML")])


def test_wet_goes_by_lengths_and_keeps_the_text(read, write, any_batches):
    quoting = "A header:\r\n\r\n" + record("inner").decode()
    records = [record("a: b", "warcinfo"), record(quoting), record(b"\xff"), record("día\n", url="<http://b/>")]
    found = read(write("a.warc.wet.gz", b"".join(map(gzip.compress, records))), columns={"url": "at"}, on_error="skip")
    assert (found.texts, found["at"]) == ([quoting, "día\n"], ["https://example.org/", "http://b/"])
    assert (found.lines, found.reasons, counts(found)[wet.INFO_RECORDS]) == ([2, 4], [(3, "invalid bytes")], 1)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.wet", record("one") + record("two")[:-6], "record 2: the file is cut short"),
        ("a.wet", record("one").replace(b": 3", b": 2"), "does not end where its length says"),
        ("a.wet", record("one") + b"junk", "record 2: there is no WARC header"),
        ("a.warc", record("HTTP/1.1 200 OK", "response"), "is a response record.*WET"),
        ("a.warc.wat", record("{}", "metadata"), "is a metadata record.*WET"),
    ],
)
def test_what_is_no_whole_wet_file_is_refused(read, write, any_batches, name, data, message):
    with pytest.raises(DataBundleError, match=message):
        read(write(name, data), on_error="skip")


def test_the_advice_on_a_whole_segment_gives_its_text(read, write, tmp_path):
    for name, kind in [("a.warc.gz", "response"), ("a.warc.wat.gz", "metadata"), ("a.warc.wet.gz", "conversion")]:
        write(f"segment/{name}", gzip.compress(record(kind, kind)))
    with pytest.raises(DataBundleError, match=r"'\*.warc.gz' '\*.wat.gz'"):
        read(tmp_path / "segment")
    assert read(tmp_path / "segment", exclude=["*.warc.gz", "*.wat.gz"]).texts == ["conversion"]


def test_wikiextractor(read, write, any_batches):
    path = write("wiki_00", doc('The "A"', "A\n\none") + "\n" + doc("B", "two") + doc("C", "cut")[:-8])
    found = read(path, format="wikiextractor", columns="title", on_error="skip")
    assert (found.texts, found["title"]) == (["A\n\none", "two"], ['The "A"', "B"])
    assert (found.lines, found.reasons) == ([1, 8], [(12, "bad XML")])


def test_code_is_verbatim_and_binary_files_are_counted(read, tmp_path, any_batches):
    files = {
        "a/b.py": "\ufeffx = 1\r\n",
        "c.json": '{"text": 1}',
        "d.o": "\x7fELF\0",
        "e.dat": b"\x01\xff",
        "f.c": b"\xe9",
    }
    with zipfile.ZipFile(path := tmp_path / "tree.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    found = read(path, format="code", columns="path", on_error="skip")
    assert dict(zip(found["path"], found.texts, strict=True)) == {name: files[name] for name in ("a/b.py", "c.json")}
    assert (counts(found)[code.BINARY_FILES], found.reasons) == (2, [(0, "invalid bytes")])


class Interrupt(Stage):
    def __init__(self, armed):
        self.armed = armed

    def describe(self):
        return {"pipe": "Interrupt", "arguments": {}}

    def __call__(self, batch):
        if self.armed and "Text 150" in batch["text"].to_pylist():
            raise KeyboardInterrupt
        return batch


@pytest.mark.parametrize(
    ("format", "make"),
    [
        ("mediawiki", lambda texts: dump(*(page("T", "old", text) + page("U", "#REDIRECT [[T]]") for text in texts))),
        ("wet", lambda texts: b"".join(map(record, texts))),
        ("wikiextractor", lambda texts: "".join(doc("T", text) for text in texts)),
    ],
)
def test_a_run_resumes_on_several_workers(write, corpus, tmp_path, pairs_in, small_batches, caplog, format, make):
    lines, texts = corpus([f"Text {number}" for number in range(200)])
    path = write("input", make(texts))

    def bundle(path=path, format=format, armed=False):
        made = (Tokenize("byte") | AppendEOD()).process(load(path, format=format))
        set_recipe(made["train"], recipe_of(made["train"]).then(Interrupt(armed)))
        return made

    with pytest.raises(KeyboardInterrupt):
        write_megatron(bundle(armed=True), tmp_path / "run/a", num_proc=1)
    with caplog.at_level("INFO"):
        resumed = write_megatron(bundle(), tmp_path / "run/a", num_proc=2)
    assert "Resuming" in caplog.text
    assert resumed.manifest["counts"] == write_megatron(bundle(), tmp_path / "whole/a").manifest["counts"]
    write_megatron(bundle(lines, None), tmp_path / "lines/a")
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "lines") != {}
    assert "encoded again" in verify(tmp_path / "run/a", source=bundle()).passed[-1]


def test_inspect_names_the_page_while_the_dump_is_unchanged(cli, write):
    path = write("a.xml", dump(page("A", "abc"), page("B", "#REDIRECT [[A]]"), page("Comet", "def")))
    cli("preprocess", "--input", path, "--format", "mediawiki", "--tokenizer", "byte", "--output-prefix", "o")
    assert "a.xml, page 3 (Comet)  <- here" in cli("inspect", "o", "--token-offset", 5).out
    write("a.xml", dump(*[page("Other", "x")] * 3))
    (source,) = json.loads(cli("inspect", "o", "--token-offset", 5, "--json").out)["sources"]
    assert source["line"] == 3 and "title" not in source
