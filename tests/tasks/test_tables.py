"""Files as people really save them give the same texts, or a message that names the cause."""

import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recipemgr import UserError
from recipemgr.tasks.classes import class_numbers
from recipemgr.tasks.text.data import read_texts

TEXTS = ["Café, at last", 'He said "no"; twice']
CSV = 'id,text,label\n1,"Café, at last",1\n2,"He said ""no""; twice",0\n'
ROWS = [{"text": TEXTS[0], "label": 1}, {"text": TEXTS[1], "label": 0}]


def read(folder, name, contents, columns=(), pairs="never"):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_texts(folder / name, columns, pairs)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        *((name, CSV) for name in ("a.csv", "a.txt", "stdin")),
        *((name, json.dumps(ROWS, indent=1)) for name in ("a.json", "stdin")),
        ("stdin", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS)), "label": {0: 1, 1: 0}})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS)), "label": {1: 0, 0: 1}})),
        ("a.csv", "Exported,by,Anna\n" + CSV),
        *(("a.CSV", CSV.encode(encoding)) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "Text export\n\n" + CSV.replace("\n", ",\r\n") + ",,,\n"),
        ("a.csv", 'sep=;\n Review Text ;Label\nCafé, at last;1\n"He said ""no""; twice";0'),
        ("a.tsv", 'label\tsentence\n1\tCafé, at last \n0\tHe said "no"; twice\n'),
        ("a.txt", 'text\tlabel\nCafé, at last\t1\nHe said "no"; twice\t0\n'.encode("utf-16")),
        (
            "a.jsonl",
            r'{"text": "Café, at last", "label": 1}  {"label": 0, "text": "He said \"no\"; twice"}',
        ),
        (
            "a.json",
            r'[{"text": "Café, at last", "label":1},{"text": "He said \"no\"; twice", "label": 0}]',
        ),
    ],
)
def test_a_table_in_any_form(tmp_path, name, contents):
    texts, table = read(tmp_path, name, contents)
    assert texts == TEXTS
    assert class_numbers(table.labels(None), {"class_names": ["bad", "good"]}, True) == [1, 0]


def test_parquet_lines_and_files_with_no_header(tmp_path):
    pq.write_table(pa.table({"sentence": TEXTS, "idx": [0, 1]}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet", (), "never")[0] == TEXTS
    assert read(tmp_path, "stdin", (tmp_path / "a.parquet").read_bytes())[0] == TEXTS
    assert read(tmp_path, "a.txt", "fine\t1\ndull\t0\n", ["1"])[0] == ["fine", "dull"]
    assert read(tmp_path, "a.txt", "\ufeff" + "\r\n\r\n".join(TEXTS))[0] == TEXTS
    assert read(tmp_path, "a.txt", "text\nsentence\n")[0] == ["text", "sentence"]
    assert read(tmp_path, "a.csv", "text\n" + "\n".join(TEXTS))[0] == TEXTS
    assert read(tmp_path, "a.csv", CSV.partition("\n")[2], ["2"])[0] == TEXTS
    assert read(tmp_path, "a.tsv", 'text\tlabel\n" so " dull\t0\nfine\t1')[0] == [
        '" so " dull',
        "fine",
    ]


@pytest.mark.parametrize(
    ("name", "contents", "texts"),
    [
        ("a.txt", "€5\n", ["€5"]),
        ("a.txt", "No, comment\nSo, so\nFine\n", ["No, comment", "So, so", "Fine"]),
        ("a.txt", "a\tb\nc\n", ["a\tb", "c"]),
        ("a.jsonl", '{"text": NaN}\n{"text": "nan"}\n', ["", "nan"]),
        ("a.tsv", 'text\tlabel\n" a\t0\nb\t1\nc "\t1\n', ['" a', "b", 'c "']),
        ("a.tsv", 'text\tlabel\n"a"\t0\n"two\nlines"\t1\n', ["a", "two\nlines"]),
        ("a.csv", "text\nhello\nno, comment\nbye\n", ["hello", "no, comment", "bye"]),
        ("a.csv", "Exported,today\ntext,category\nfine,text\n", ["fine"]),
        ("a.csv", "Exported,today\n\ntext,2024\nfine,1\n", ["fine"]),
        ("a.csv", "text\nnice\nreview\ndull\n", ["nice", "review", "dull"]),
        ("a.csv", "Review\ntext,label\na,1\n", ["a"]),
        ("a.json", '{"text": ["a b", "c"], "label": [0, 1]}', ["a b", "c"]),
    ],
)
def test_no_text_is_lost_or_garbled(tmp_path, name, contents, texts):
    assert read(tmp_path, name, contents)[0] == texts


@pytest.mark.parametrize(
    ("name", "contents", "columns"),
    [
        ("a.txt", "who\tAnna\n", ()),
        ("a.jsonl", '["who", "Anna"]\n', ()),
        ("a.csv", "passage,id,query\nAnna,1,who\n", ()),
        ("a.csv", "Sentence 1,Sentence 2\nwho,Anna\n", ()),
        ("a.csv", "b,a\nAnna,who\n", ("a", "b")),
    ],
)
def test_pairs(tmp_path, name, contents, columns):
    assert read(tmp_path, name, contents, columns, "always")[0] == [("who", "Anna")]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.csv", "left,right\na,b\n", "the columns 'left', 'right'"),
        ("a.csv", "text,sentence,id\na,b,1\n", "any of 'text', 'sentence'.* 'id'"),
        ("a.csv", "fine,1\nreview,-0.5\ndull,0\n", "the columns 'fine', '1'"),
        ("a.csv", "fine,good\nreview,neutral\ndull,bad\n", "the columns 'fine', 'good'"),
        ("a.csv", "text,text\na,b\n", "any of 'text', 'text '"),
        ("a.csv", "text,label\nfine,1\nso, so,0\n", "a.csv:3 has more cells"),
        ("a.csv", 'text,label\n"never closed,1\n', "is not CSV"),
        ("a.csv", "text,label\n", "holds no samples"),
        ("a.txt", "fine\t1\ndull\t0\n", r"the columns 1 \('fine'\), 2 \('1'\)"),
        ("a.txt", "Café\nCafé".encode()[:-1], "a.txt:2 is not in UTF-8"),
        ("a.txt", "", "holds no samples"),
        ("a.txt", "Привет, как дела? Это сообщение.".encode("cp1251"), "in UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x81\x8d", "save it as CSV"),
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', "line 2"),
        ("a.jsonl", '{"text": {"en": "a"}}\n', "is not a text"),
        ("a.parquet", "text\n", "not Parquet"),
    ],
)
def test_refusals(tmp_path, name, contents, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, name, contents)


def test_parquet_asks_for_pyarrow_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read(tmp_path, "a.parquet", "PAR1")


def test_labels_go_by_name_before_number_and_strangers_are_not_used():
    stars = {"class_names": ["1", "2", "3"]}
    assert class_numbers(["1", 2.0, " 3"], stars, True) == [0, 1, 2]
    assert class_numbers(["GOOD", "bad"], {"class_names": ["bad", "good"]}, True) == [1, 0]
    with pytest.warns(UserWarning, match="'-1'.* not used"):
        assert class_numbers([-1, 0], stars, False) is None
    with pytest.raises(UserError, match=r"label_column.*'spam'"):
        class_numbers(["spam"], stars, True)
