"""Recipes as people really save them read like clean ones, or are refused with the cause."""

import textwrap

import pytest

from recipemgr.recipe import bundled_names, load, read
from tests.recipe.samples import CLEAN, refusal

CARD = f"---\n{CLEAN}---\n\n# A card\n\nText.\n"
FENCED = f"# A page\n\n```bash\nls\n```\n\n```yaml\n{CLEAN}```\n\nText.\n"

SAVED = {
    "bom.yaml": CLEAN.encode("utf-8-sig"),
    "crlf.yaml": CLEAN.replace("\n", "\r\n").encode(),
    "cr.yaml": CLEAN.replace("\n", "\r").encode(),
    "notepad.md": CARD.replace("\n", "\r\n").encode("utf-16"),
    "big-endian.yaml": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "unmarked-le.yaml": CLEAN.encode("utf-16-le"),
    "unmarked-be.yaml": CLEAN.encode("utf-16-be"),
    "utf-32.yaml": CLEAN.encode("utf-32"),
    "windows-1252.yaml": f"# caf\xe9 \u2026 \u20ac\n{CLEAN}".encode("cp1252") + b"# \x81\n",
    "dos-end.yaml": CLEAN.encode() + b"\x1a",
    "UPPER.YAML": CLEAN,
    "mixed.Yml": CLEAN,
    "card.MD": CARD,
    "no-last-break.yaml": CLEAN.rstrip(),
    "opened.yaml": f"---\n{CLEAN}",
    "closed.yaml": f"{CLEAN}...\n",
    "marked.yaml": f"%YAML 1.1\n---\n{CLEAN}...\n",
    "commented.yaml": f"# Licence\n---\n{CLEAN}---\n",
    "doubled.yaml": f"---\n---\n{CLEAN}",
    "card-saved-as.yaml": CARD,
    "indented.yaml": textwrap.indent(CLEAN, "    "),
    "tabs-in-blank-lines.yaml": CLEAN.replace("\n\n", "\n\t\n") + "\t# done\n",
    "licensed.md": f"<!--\nLicence\n---\n-->\n\n<!-- more -->\n{CARD}",
    "plus.md": CARD.replace("---", "+++"),
    "spaced.md": CARD.replace("---", "--- "),
    "pandoc.md": f"---\n{CLEAN}...\nText.\n",
    "with-example.md": f"{CARD}\n```yaml\n- !Other\n```\n",
    "with-indented-example.md": f"{CARD}\nFor instance:\n\n    - !Other\n\n- ![logo](a.png)\n",
    "fenced.md": FENCED,
    "tildes.md": FENCED.replace("```", "~~~"),
    "fenced-card.md": f"```\n---\n{CLEAN}---\n```\n",
    "model-card.md": f"---\nlicense: mit\n---\n{FENCED}",
    "in-a-list.md": "1. Save this:\n" + textwrap.indent(f"```yml\n{CLEAN}```\n", "   "),
    "in-html.md": "<details>\n" + textwrap.indent(f"```yaml\n{CLEAN}```\n", "    "),
    "unclosed-fence.md": f"Text.\n```yaml\n{CLEAN}".rstrip(),
    "long-fence.md": f"````\n```\n````\n````yaml\n{CLEAN}````\n",
    "quoted.yaml": CLEAN.replace("10", "'10'").replace("0.9", '"0.9"').replace("0.05", "'5e-2'"),
    "lone-string.yaml": CLEAN.replace("[fc.weight]", "fc.weight"),
    "lone-list.yaml": CLEAN.replace("0.05", "[0.05]").replace("10", "[10]"),
    "lone-modifier.yaml": CLEAN.replace("  - !Epoch", "    !Epoch"),
}


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_reads_like_the_clean_one(name, tmp_path):
    path = save(tmp_path, name, SAVED[name])
    assert load(path) == load(str(path)) == load(read(path).text) == load(CLEAN)


AMBIGUOUS = {
    "tab.yaml": (CLEAN.replace("    start_epoch: 1", "\tstart_epoch: 1"), "tabs", 15),
    "comma.yaml": (CLEAN.replace("0.9", "0,9"), "decimal comma", 14),
    "comma-in-eval.yaml": (CLEAN.replace("epochs: 10", "epochs: 9,5"), "decimal comma", 16),
    "comma-in-braces.yaml": ("- !SetLearningRateModifier {learning_rate: 0,9}", "a point", 1),
    "percent.yaml": (CLEAN.replace("0.9", "90%"), "percentage; write 0.9", 14),
    "below.md": (f"---\nepochs: 3\n---\n{CLEAN}", "below the front matter", 9),
    "split.md": (CARD.replace("pruning_mod", "---\npruning_mod"), "below the front matter", 13),
    "split.yaml": ("---\n" + CLEAN.replace("pruning_mod", "---\npruning_mod"), "below", 13),
    "two-documents.yaml": (f"{CLEAN}---\nepochs: 3\n", "second YAML document", 19),
    "two-marked-documents.yaml": (f"---\n{CLEAN}---\nepochs: 3\n", "second YAML document", 20),
    "empty.yaml": ("", "empty", 1),
    "blank.md": ("\ufeff \n\n", "empty", 1),
    "comments.yaml": ("# nothing\n", "empty", 1),
    "page.yaml": ("\n\n<!DOCTYPE html>\n<html lang=en>\n<p>a: b</p>", "HTML page", 1),
    "page.md": ("<!-- saved from url -->\n<HTML><body>", "HTML page", 1),
    "rich.yaml": (r"{\rtf1\ansi modifiers:}", "rich text", 1),
    "lfs.yaml": ("version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS", 1),
    "weights.yaml": (b"PK\x03\x04\x00\x00\x08\x08\x80", "binary", 1),
    "not-found.yaml": ("404 Not Found", "plain text", 1),
    "bare.md": (CLEAN, "front matter", 6),
    "late.md": (f"# Title\n{CARD}", "front matter", 8),
    "unclosed.md": (f"---\n{CLEAN}", "never closed", 7),
    "two-blocks.md": (FENCED + FENCED, "2 fenced blocks", 35),
    "pasted.yaml": (CLEAN.replace("  ", "\xa0\xa0"), "non-breaking space", 6),
    "after-key.yaml": (f"rate:\xa00.1\n{CLEAN}", "non-breaking space", 1),
    "conflict.yaml": (f"a: 1\n<<<<<<< HEAD\nb: 2\n=======\n{CLEAN}", "merge conflict", None),
    "backslash.yaml": (CLEAN.replace("fc.weight", r'"re:fc\d"'), "single quotes", 12),
    "control.yaml": (f"{CLEAN}\x1b[2J", r"'\x1b'", 18),
    "recipe.yaml.txt": (CLEAN, ".yaml, .yml or .md", None),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_file_is_refused_with_its_cause(name, tmp_path):
    content, cause, line = AMBIGUOUS[name]
    path = save(tmp_path, name, content)
    fault = refusal(path).faults[-1]
    assert cause in fault.problem
    assert fault.file == str(path)
    assert line in (None, fault.line)


@pytest.mark.parametrize("page", [f"<!--\n\n-->\n{CARD}", FENCED])
def test_lines_are_counted_in_the_page_as_saved(page, tmp_path):
    page = page.replace("init_sparsity", "init_sparsty")
    error = refusal(save(tmp_path, "page.md", page.replace("\n", "\r\n")))
    assert "init_sparsty" in page.splitlines()[error.line - 1]


def test_a_fence_inside_a_yaml_string_is_not_the_recipe():
    assert load(f"notes: |\n  ```\n  - !Other\n  ```\n{CLEAN}") == load(CLEAN)


def test_utf_8_survives_beside_a_windows_comment(tmp_path):
    content = b"# \xe9\n" + f"__metadata__: {{by: Zo\xeb}}\n{CLEAN}".encode()
    assert load(save(tmp_path, "mixed.yaml", content)).metadata == {"by": "Zo\xeb"}


def test_a_missing_file_is_named_with_its_nearest_neighbour(tmp_path):
    real = save(tmp_path, "prune.yaml", CLEAN)
    error = refusal(tmp_path / "prune.yml")
    assert (error.file, error.suggestion) == (str(tmp_path / "prune.yml"), str(real))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("zoo:cv/classification/resnet", "SparseZoo is gone"),
        ("https://example.invalid/recipe.yaml", "not downloaded"),
        ("", "empty"),
        (".", "folder"),
        ("x" * 5000, "cannot be read"),
        ("a\0.yaml", "no such file"),
        (None, "NoneType"),
        ("prune-quantise", "did you mean 'prune-quantize'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_source_that_is_no_recipe(source, cause):
    assert cause in str(refusal(source))


def test_bundled_recipes_load_by_name_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "prune-quantize" in bundled_names()
    assert all(load(name).ordered for name in bundled_names())
