import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

DOCUMENT = "</span></div><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
FILE_NAME = "\"><img src=x onerror=document.title='ran'>$\\x$.jsonl"
PROBE = """<script>addEventListener("load", () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    title: document.title,
    scripts: all("script").length,
    pictures: all("img").map((picture) => [picture.src.slice(0, 5), picture.naturalWidth > 0]),
    samples: all(".tokens").map((sample) => sample.textContent),
    colours: new Set(all(".tokens span").map((token) => getComputedStyle(token).backgroundColor)).size,
    cells: all("td").map((cell) => cell.textContent),
    fetched: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth - innerWidth,
  });
})</script>"""


def rendered(page, profile):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={profile}", "--window-size=600,800", "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def test_hostile_text_and_file_names_stay_text(cli, tmp_path):
    for name in (FILE_NAME, "plain.jsonl"):
        Path(name).write_text((json.dumps({"text": DOCUMENT}) + "\n") * 20)
    inputs = ["--input", FILE_NAME, "plain.jsonl"]
    assert cli("preprocess", *inputs, "--tokenizer", "byte", "--output-prefix", "<b>run").status == 0
    page = Path(cli("report", "<b>run").out.strip()).read_text()

    # The page's own policy forbids scripts. Without it the probe can run, and so could any markup that slipped in.
    unguarded, policies = re.subn(r"<meta http-equiv=\"Content-Security-Policy\"[^>]*>", lambda _: PROBE, page)
    assert policies == 1
    (probed := tmp_path / "probed.html").write_text(unguarded)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", rendered(probed, tmp_path / "one"), re.S)[1]))
    assert (seen["title"], seen["scripts"], seen["fetched"]) == ("<b>run: databundle report", 1, 0)
    assert seen["pictures"] == [["data:", True]] * 2
    assert seen["samples"] == [DOCUMENT + "<|endoftext|>"] * 6
    assert FILE_NAME in seen["cells"]
    assert seen["colours"] == 6
    assert seen["overflow"] <= 0

    probed.write_text(page.replace("</head>", PROBE + "</head>"))
    assert "<h2>Sample documents</h2>" in rendered(probed, tmp_path / "two")  # The policy kept the probe from running.
