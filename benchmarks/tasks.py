"""Six models of the Hub through ``recipemgr compress`` and ``recipemgr.load``, beside dense INT8.

    python -m benchmarks.tasks DATA --only sst2 minilm

The whole call is timed, with its tokenizer or its resizing, on inputs that the search never saw.
The peers run behind the same code, so only the model's runtime differs. Models that are already in
--folder are kept. ``benchmarks/pretrained.py`` describes DATA, of which this needs
photos/unlabelled/ too.
"""

from __future__ import annotations

import argparse
import copy
import json
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import recipemgr
from benchmarks import peers
from recipemgr.tasks.base import Source, Task
from recipemgr.tasks.embeddings import neighbours_kept
from recipemgr.tasks.text.data import read_texts
from recipemgr.tasks.text.rank_score import lists_to_rank
from recipemgr.utils.onnx_runtime import open_session

BATCH = 16
_TESTED = 800  # sentences of Wikipedia, from the last articles
_CALIBRATION = 32  # samples for the peers' quantizers


class Data(NamedTuple):
    """The file or folder to compress on, and the inputs to test on, with any labels."""

    path: Path
    inputs: Sequence[Any]
    labels: Sequence[int] | None = None


def sst2(data: Path, folder: Path) -> Data:
    """Most lines of the training set are fragments, and those of the dev set whole sentences."""
    header, *rows = (data / "sst2/train.tsv").read_text(encoding="utf-8").splitlines()
    path = _written(folder / "train.tsv", [header, *(r for r in rows if len(r.split()) > 10)])
    texts, table = read_texts(data / "sst2/dev.tsv", (), "never")
    return Data(path, texts, [int(label) for label in table.columns["label"]])


def wikipedia(data: Path, folder: Path) -> Data:
    texts = _sentences(data)
    return Data(_written(folder / "train.txt", texts[:-_TESTED]), texts[-_TESTED:])


def wikipedia_pairs(data: Path, folder: Path) -> Data:
    """A query is a few words of a sentence. To test, it gets 16 that share words with it."""
    pairs = [(" ".join(text.split()[1:7]), text) for text in _sentences(data)]
    tested = pairs[-_TESTED:]
    lists = lists_to_rank(random.Random(0).sample(tested, _TESTED), 100 * BATCH)
    path = _written(folder / "train.txt", ["\t".join(pair) for pair in pairs[:-_TESTED]])
    return Data(path, [pair for own in lists for pair in own])


def photos(data: Path, folder: Path) -> Data:
    files = sorted((data / "photos/test").glob("*.jpg"))
    return Data(data / "photos/unlabelled", files, [int(file.stem) for file in files])


def _sentences(data: Path) -> list[str]:
    path = data / "wikitext-2/valid.txt"
    found = re.findall(r"[A-Z][^\n=]*? \.(?= )", path.read_text(encoding="utf-8"))
    return [text for text in found if "<unk>" not in text and 7 < len(text.split()) < 60]


def _written(path: Path, lines: Sequence[str]) -> Path:
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def accuracy(model: Task, data: Data, dense: Any, found: Any) -> float:
    names = model.about["class_names"]
    hits = [each["label"] == names[label] for each, label in zip(found, data.labels, strict=True)]
    return 100 * statistics.fmean(hits)


def neighbours(model: Task, data: Data, dense: Any, found: Any) -> float:
    return neighbours_kept(dense, found)["neighbours_kept"]


def cosine(model: Task, data: Data, dense: Any, found: Any) -> float:
    norms = np.linalg.norm(dense, axis=1) * np.linalg.norm(found, axis=1)
    return 100 * float(np.mean((dense * found).sum(1) / norms))


def rank_correlation(model: Task, data: Data, dense: Any, found: Any) -> float:
    """Average Spearman's over the queries."""
    ranks = (scores.reshape(-1, BATCH).argsort().argsort() for scores in (dense, found))
    return 100 * statistics.fmean(np.corrcoef(*both)[0, 1] for both in zip(*ranks, strict=True))


def f1(model: Task, data: Data, dense: Any, found: Any) -> float:
    theirs, ours = (
        {
            (at, e["entity_group"], e["start"], e["end"])
            for at, some in enumerate(side)
            for e in some
        }
        for side in (dense, found)
    )
    return 200 * len(theirs & ours) / (len(theirs) + len(ours))


class Row(NamedTuple):
    """``targets`` are speed-ups over dense INT8: one input at a time, and in unsorted batches."""

    model: str
    data: Callable[[Path, Path], Data]
    quality: Callable[[Task, Data, Any, Any], float]
    targets: Sequence[float]


ROWS = {
    "sst2": Row(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", sst2, accuracy, (2.5, 3.5)
    ),
    "minilm": Row("sentence-transformers/all-MiniLM-L6-v2", sst2, neighbours, (1.5, 2)),
    "reranker": Row(
        "cross-encoder/ms-marco-MiniLM-L6-v2", wikipedia_pairs, rank_correlation, [1.3]
    ),
    "ner": Row("dslim/bert-base-NER", wikipedia, f1, [1.3]),
    "vit": Row("google/vit-base-patch16-224", photos, accuracy, [1.3]),
    "dinov2": Row("facebook/dinov2-small", photos, cosine, [1.3]),
}


def compress(row: Row, data: Data, folder: Path, flags: Sequence[str]) -> None:
    from recipemgr.cli import main

    goal = ["--dataset-path", str(data.path), "--max-drop", "1", *flags]
    start = time.process_time()
    try:
        main(["compress", row.model, *goal, "--output-dir", str(folder)])
    except SystemExit as done:
        if done.code:
            raise
    print(f"compress took {(time.process_time() - start) / 60:.1f} minutes of CPU time")


def prepare_peers(row: Row, data: Data, folder: Path) -> None:
    """Export the float model as the command does, and have each peer quantize it."""
    from recipemgr.tasks import task_named
    from recipemgr.tasks.recognition import task_of, with_model
    from recipemgr.utils.onnx_metadata import about_entry

    source = with_model(Source(dataset_path=data.path, num_samples=_CALIBRATION), row.model, False)
    job, dense = task_named(task_of(source)).open(source), SimpleNamespace(resolution=None)
    folder.mkdir(exist_ok=True)
    metadata = about_entry(task_of(source), job.save(folder, dense))
    file = folder / "model.onnx"
    recipemgr.export_onnx(job.model, path=file, metadata=metadata, **job.export_options(dense))
    feeds = []
    for inputs, _ in job.batches:
        named = inputs if isinstance(inputs, dict) else {"input": inputs}
        for at in range(len(next(iter(named.values())))):
            length = int(named["attention_mask"][at].sum()) if "attention_mask" in named else None
            feeds.append({key: each[at : at + 1, :length].numpy() for key, each in named.items()})
    peers.quantized_by_peers(file, feeds, folder)


def behind(model: Task, runner: Callable[[Any], Any], pads: bool = True) -> Task:
    """Put another runtime behind a model. One that ``pads`` gets each batch whole, as is usual."""
    twin = copy.copy(model)
    twin.engine = SimpleNamespace(run=lambda names, feed: runner(feed), packs_tokens=pads)
    return twin


def seconds(
    models: dict[str, Task], calls: Sequence[Sequence[Any]], rounds: int
) -> dict[str, float]:
    """Time the models in turns. Each counts with its best round, after one to warm up."""
    best = dict.fromkeys(models, float("inf"))
    for turn in range(rounds + 1):
        for name, model in models.items():
            start = time.process_time()
            for inputs in calls:
                model(inputs)
            best[name] = min(best[name], time.process_time() - start) if turn else best[name]
    return best


def answers(model: Task, data: Data) -> list[Any]:
    return [model([one])[0] for one in data.inputs]


def kept_answers(model: Task, data: Data, stem: Path) -> list[Any]:
    """Run a model that no search changes only once."""
    if not (file := stem.with_suffix(".json")).exists():
        file.write_text(json.dumps(answers(model, data), default=lambda array: array.tolist()))
    return json.loads(file.read_text())


def measure(row: Row, data: Data, folder: Path, rounds: int, with_quality: bool) -> None:
    file = folder / "float" / "model.onnx"
    plain = recipemgr.load(file)
    images = "preprocessing" in plain.about
    like = {"input": np.zeros((1, 3, 224, 224), np.float32)} if images else None
    runners = peers.open_peers(peers.quantized_by_peers(file, [], file.parent), like=like)
    models = {name: behind(plain, runner) for name, runner in runners.items()}
    models["float"] = behind(plain, partial(open_session(file).run, None))
    models["ours"] = recipemgr.load(folder / "compressed")

    timed, compared = data.inputs[: 4 if images else 6 * BATCH], {"float": None}
    for size, target in zip((1, BATCH), row.targets, strict=False):
        calls = [timed[start : start + size] for start in range(0, len(timed), size)]
        taken = seconds(models, calls, rounds)
        peer = min(runners, key=taken.__getitem__)
        compared[peer] = None
        gain, note = taken[peer] / taken["ours"], ""
        if size > 1:
            grouped = {name: behind(plain, runner, pads=False) for name, runner in runners.items()}
            again = seconds(grouped | {"ours": models["ours"]}, calls, rounds)
            least = min(again[name] for name in grouped) / again["ours"]
            note = f"; {least:.2f} if it groups by length"
        print(
            f"| {row.model}, {size} at a time | {1000 * taken['ours'] / len(timed):.2f} ms each "
            f"| {taken['float'] / taken['ours']:.2f} | {gain:.2f} ({peer}{note}) "
            f"| {target}: {'met' if gain >= target else 'MISSED'} |",
            flush=True,
        )
    if with_quality:
        found = {name: kept_answers(models[name], data, file.parent / name) for name in compared}
        found["ours"] = answers(models["ours"], data)
        if isinstance(found["ours"][0], (np.ndarray, np.floating)):
            found = {name: np.array(rows) for name, rows in found.items()}
        scores = (
            f"{name} {row.quality(plain, data, found['float'], found[name]):.2f}" for name in found
        )
        print(
            f"| {row.quality.__name__} on {len(data.inputs)} inputs: {', '.join(scores)} | | | | |"
        )


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path)
    flags.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    flags.add_argument("--folder", type=Path, default=Path("runs/tasks"))
    flags.add_argument("--rounds", type=int, default=3, help="of timing; with 0 it only prepares")
    flags.add_argument("--no-quality", action="store_true", help="only time the models")
    args, for_compress = flags.parse_known_args()  # the others go to the command, as --minutes does
    print("| Model | Time | Over float | Over dense INT8 | Target |\n|---|---|---|---|---|")
    for name in args.only:
        row, folder = ROWS[name], args.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        data = row.data(args.data, folder)
        if not (folder / "float" / "openvino.xml").exists():
            prepare_peers(row, data, folder / "float")
        if not (folder / "compressed").exists():
            compress(row, data, folder / "compressed", for_compress)
        if args.rounds:
            measure(row, data, folder, args.rounds, not args.no_quality)


if __name__ == "__main__":
    main()
