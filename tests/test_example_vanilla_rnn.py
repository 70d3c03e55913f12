import re
import runpy
import sys
import unicodedata
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "vanilla_rnn.py"
TEXT = "".join(f"{n} crème brûlées, {n % 7} cafés\n" for n in range(100))


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(x) for x in re.search(r"Held-out loss (\S+) .* is (\S+)\.", output).groups()]


def test_it_learns_samples_and_freezes(run):
    output = run("--steps", 200, "--prompt", "The class")
    held_out, entropy = losses(output)
    assert held_out < 0.7 * entropy
    assert "| The class" in output
    assert re.findall(r"^rnn +rnn +(\w+)", output, re.MULTILINE) == ["training", "inference"]
    before, after = re.search(r"arena, MiB +(\S+) +(\S+)", output).groups()
    assert float(after) < float(before)


def test_a_bom_crlf_and_decomposed_accents_give_the_same_result(run, tmp_path):
    (tmp_path / "clean").write_text(TEXT, "utf-8")
    (tmp_path / "windows").write_text(
        unicodedata.normalize("NFD", TEXT), "utf-8-sig", newline="\r\n"
    )
    clean, windows = (run(tmp_path / name, "--steps", 3) for name in ("clean", "windows"))
    assert losses(clean) == losses(windows)


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (TEXT.encode("cp1252"), [], "not utf-8 text.*--encoding"),
        (b"a\0" * 2000, [], "NUL"),
        (b"short", [], "has 5 characters"),
        (None, [], "cannot read"),
        (TEXT.encode(), ["--prompt", "Z"], "the text lacks: Z"),
    ],
    ids=["encoding", "binary", "short", "missing", "prompt"],
)
def test_bad_input_is_refused_by_cause(contents, options, message, run, tmp_path):
    if contents:
        (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "text", *options)
