"""The engine against dense INT8: the faster of ONNX Runtime and OpenVINO, each self-quantized.

    python -m benchmarks.engine --folder models                  # keeps the files for another run
    python -m benchmarks.engine --folder models --only wide --models ViT-S YOLOv8n
    python -m benchmarks.engine --folder models --only table text --avx2
    python -m benchmarks.engine --folder models --plot docs/engine.png

It needs the ``peers`` extra. The models are those of ``architectures``. One thread is timed by the
CPU's clock, and two by the wall's.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.architectures import ARCHITECTURES, MINILM, Files
from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.peers import OPENVINO, open_peers
from recipemgr.engine import Engine
from recipemgr.engine.kernels.jit import compiled
from recipemgr.engine.kernels.targets import host_targets
from recipemgr.utils.onnx_runtime import open_session
from recipemgr.utils.openvino import Feeds, Runner

# The architecture, its sparsity, how many neighbouring inputs are zeroed together, and the target.
TABLE = (
    ("ResNet-50", 0, 4, 1.1),
    ("ResNet-50", 0.5, 4, 1.7),
    ("ResNet-50", 0.7, 1, 1.9),
    ("ResNet-50", 0.7, 4, 2.5),
    ("ResNet-50", 0.9, 4, 4.5),
    ("MobileNetV2", 0.9, 4, 2.2),
    ("DistilBERT", 0.9, 4, 5),
)
SPARSITIES = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
Seconds = dict[str, list[float]]


def engine(path: Path, threads: int = 1) -> Runner:
    return partial(Engine(path, threads).run, None)


def described(name: str, sparsity: float, block: int = 4) -> str:
    pattern = "single zeros" if block == 1 else f"blocks of {block}"
    return f"{name} at {sparsity:.0%} in {pattern}" if sparsity else f"{name} with no zeros"


def race(
    runners: Mapping[str, Runner], stream: Sequence[Feeds], seconds: float, threads: int = 1
) -> Seconds:
    """Time passes over the stream in turns, for about so many seconds."""
    clock = time.process_time if threads == 1 else time.perf_counter
    passes = {name: lambda run=run: list(map(run, stream)) for name, run in runners.items()}
    # The engine tunes its kernels for an image in its second call.
    first = interleaved(passes, 2 if len(stream) == 1 else 1, torch.device("cpu"), clock=clock)
    a_round = sum(times[-1] for times in first.values())
    # A short pass runs once off the clock before its turn, as another has taken the caches.
    resets = passes if a_round < 0.3 else None
    rounds = max(3, int(seconds / a_round / (2 if resets else 1)))
    return interleaved(passes, rounds, torch.device("cpu"), resets, clock)


def against_peers(what: str, seconds: Seconds, target: float | None) -> None:
    """Report the engine's speed over that of the fastest of the others."""
    medians = {name: 1000 * Spread.of(times).median for name, times in seconds.items()}
    peer = min(medians.keys() - {"engine"}, key=medians.__getitem__)
    faster = ratio(seconds[peer], seconds["engine"])
    figure = f"{faster} times as fast: {medians['engine']:.3g} ms, {peer} {medians[peer]:.3g}"
    if target is None:
        report(what, figure, "none", None)
    else:
        report(what, figure, f"at least {target}", faster.median >= target)


def chosen(args: argparse.Namespace, *names: str) -> Iterator[Files]:
    return (Files(name, args.folder) for name in dict.fromkeys(names) if name in args.models)


def table(args: argparse.Namespace) -> None:
    """One image of 224 px, or one text of 128 tokens."""
    for files in chosen(args, *(row[0] for row in TABLE)):
        feeds = files.inputs()
        peers = open_peers(files.of_peers(), like=feeds)
        for name, sparsity, block, target in (row for row in TABLE if row[0] == files.name):
            runners = peers | {"engine": engine(files.sparse(sparsity, block))}
            seconds = race(runners, [feeds], args.seconds)
            against_peers(described(name, sparsity, block), seconds, target)


def floats(args: argparse.Namespace) -> None:
    """Float files with single zeros, against ONNX Runtime on the same file."""
    for files in chosen(args, "ResNet-50", "MobileNetV2", "DistilBERT"):
        path = files.sparse(0.9, 1, "float")
        runners = {"engine": engine(path), "ONNX Runtime": partial(open_session(path).run, None)}
        seconds = race(runners, [files.inputs()], args.seconds)
        against_peers(f"{described(files.name, 0.9, 1)}, in float", seconds, None)


def text(args: argparse.Namespace) -> None:
    """A small encoder on 128 real sentences, which come in many lengths."""
    from transformers import AutoTokenizer

    lines = (line.partition("\t")[0] for line in args.sentences.read_text().splitlines()[1:])
    sentences = [line for line in lines if len(line.split()) > 2][:128]
    encode = partial(AutoTokenizer.from_pretrained(MINILM), return_token_type_ids=False)

    def batches(size: int) -> list[Feeds]:
        groups = (sentences[start : start + size] for start in range(0, len(sentences), size))
        return [dict(encode(group, padding=True, return_tensors="np")) for group in groups]

    files, singles = Files("MiniLM", args.folder), batches(1)
    sparse, what = files.sparse(0.8), f"{described('MiniLM', 0.8)}, 128 sentences"
    compiled.cache_clear()
    runners, first = open_peers(files.of_peers()) | {"engine": engine(sparse)}, {}
    for name, run in runners.items():
        start = time.process_time()
        list(map(run, singles))
        first[name] = [time.process_time() - start]
    against_peers(f"{what}, first pass", first, 1)
    against_peers(f"{what}, later passes", race(runners, singles, args.seconds), 3.5)
    against_peers(f"{what} in padded batches of 16", race(runners, batches(16), args.seconds), 3)
    seconds = race(runners | {"engine": engine(files.exported())}, singles, args.seconds)
    against_peers("MiniLM with no zeros, 128 sentences", seconds, 1.4)


def wide(args: argparse.Namespace) -> None:
    """Every architecture, at each batch size and on small and large inputs."""
    for files in chosen(args, *ARCHITECTURES):
        for batch in args.batches:
            for size in files.sizes[: 3 if batch == 1 else 2]:
                feeds = files.inputs(batch, size)
                runners = open_peers(files.of_peers(), like=feeds) | {
                    "engine": engine(files.sparse(args.sparsity))
                }
                what = f"{described(files.name, args.sparsity)}, batch {batch} of size {size}"
                seconds = race(runners, [feeds], args.seconds / 2)
                against_peers(what, seconds, None if args.sparsity else 0.95)


def threads(args: argparse.Namespace) -> None:
    """Two threads against one, and against the peers on two."""
    for files in chosen(args, "ResNet-50", "DistilBERT"):
        feeds = files.inputs()
        peers = open_peers(files.of_peers(), 2, feeds)
        for sparsity in (0, 0.9):
            path, what = files.sparse(sparsity), described(files.name, sparsity)
            ours = {"engine": engine(path, 2)}
            # Apart from the peers, whose threads go on spinning after a call.
            seconds = race(ours | {"one": engine(path)}, [feeds], args.seconds / 2, threads=2)
            faster = ratio(seconds["one"], seconds["engine"])
            report(f"{what}: two threads against one", faster, "at least 1.6", faster.median >= 1.6)
            seconds = race(peers | ours, [feeds], args.seconds / 2, threads=2)
            against_peers(f"{what}, all on two threads", seconds, None)


def in_new_process(
    runtime: str, path: Path, stream: Sequence[Feeds], cache: str
) -> dict[str, float]:
    inputs = Path(cache, "inputs.npz")
    np.savez(inputs, **{f"{n}/{k}": x for n, feeds in enumerate(stream) for k, x in feeds.items()})
    command = [sys.executable, "-m", "benchmarks.fresh_process", runtime, path, inputs]
    return json.loads(subprocess.check_output(command, env=os.environ | {"RECIPEMGR_CACHE": cache}))


def loading(args: argparse.Namespace) -> None:
    """Opening a file and making one call, the first time ever and with its kernels on disk."""
    for files in chosen(args, "ResNet-50", "DistilBERT"):
        for sparsity in (0, 0.9):
            with tempfile.TemporaryDirectory() as cache:
                for state in ("compiled", "from the cache"):
                    found = in_new_process(
                        "engine", files.sparse(sparsity), [files.inputs()], cache
                    )
                    seconds = found["load"] + found["first"]
                    what = (
                        f"{described(files.name, sparsity)}: load and first call, kernels {state}"
                    )
                    report(what, f"{seconds:.2f} s", "under 1", seconds < 1)


def shapes(args: argparse.Namespace) -> None:
    """Two passes over 300 different shapes, against ONNX Runtime on the same file."""
    for files in chosen(args, "MiniLM", "MobileNetV2", "ResNet-18"):
        sizes = range(4, 104) if files.name == "MiniLM" else range(64, 164)
        stream = [files.inputs(batch, size) for batch in (1, 2, 3) for size in sizes]
        np.random.default_rng(0).shuffle(stream)
        for sparsity in (0.8, 0):
            with tempfile.TemporaryDirectory() as cache:
                theirs, ours, cached = (
                    in_new_process(runtime, files.sparse(sparsity), stream, cache)
                    for runtime in ("onnxruntime", "engine", "engine")
                )
            what = f"{described(files.name, sparsity)}, 300 shapes"
            for name in ("first", "second"):
                faster = theirs[name] / ours[name]
                figure = f"{faster:.2f} times as fast as ONNX Runtime's {theirs[name]:.2f} s"
                report(f"{what}, {name} pass", figure, "at least 1", faster >= 1)
            for state, found in (("compiled", ours), ("from the cache", cached)):
                more = found["megabytes"] / theirs["megabytes"]
                figure = f"{more:.2f} times ONNX Runtime's {theirs['megabytes']:.0f} MB"
                report(f"{what}, peak memory, kernels {state}", figure, "at most 2", more <= 2)


def plot(args: argparse.Namespace) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained", sharey=True)
    titles = {"ResNet-50": "one image of 224 px", "DistilBERT": "one text of 128 tokens"}
    for axis, (name, title) in zip(axes, titles.items(), strict=True):
        files = Files(name, args.folder)
        feeds = files.inputs()
        runners = open_peers(files.of_peers(), like=feeds)
        runners |= {(s, b): engine(files.sparse(s, b)) for b in (4, 1) for s in SPARSITIES}
        seconds = race(runners, [feeds], 4 * args.seconds)
        times = {key: Spread.of(own).median for key, own in seconds.items()}
        peers = {"OpenVINO": times.pop(OPENVINO)}
        peers["ONNX Runtime"] = min(times[key] for key in times if isinstance(key, str))
        best, percents = min(peers.values()), [100 * sparsity for sparsity in SPARSITIES]
        for block, label in ((4, "engine, blocks of 4"), (1, "engine, single zeros")):
            axis.plot(percents, [best / times[s, block] for s in SPARSITIES], "o-", label=label)
        for (peer, taken), style in zip(peers.items(), (":", "--"), strict=True):
            axis.axhline(best / taken, color="gray", linestyle=style, label=f"{peer}, dense INT8")
        axis.set(xlabel="sparsity (%)", title=f"{name}, {title}")
        axis.grid(alpha=0.3)
    axes[0].set(ylabel="times as fast as dense INT8", ylim=(0, None))
    axes[0].legend()
    figure.suptitle(f"INT8 on one thread ({host_targets()[0].name})")
    figure.savefig(args.plot, dpi=110)


PARTS = {part.__name__: part for part in (table, floats, text, wide, threads, loading, shapes)}


def with_only_avx2(folder: Path) -> int:
    """Run the same command again, in a process that sees no newer instructions."""
    source, library = Path(__file__).with_name("only_avx2.c"), folder.resolve() / "only_avx2.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-O2", source, "-o", library], check=True)
    flags = [flag for flag in sys.argv[1:] if flag != "--avx2"]
    command = [sys.executable, "-m", "benchmarks.engine", *flags]
    return subprocess.call(command, env=os.environ | {"LD_PRELOAD": str(library)})


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    flags.add_argument("--folder", type=Path, help="Keeps the built files for another run.")
    flags.add_argument("--seconds", type=float, default=2, help="How long to time each row.")
    flags.add_argument("--batches", nargs="+", type=int, default=(1, 16), help="For wide.")
    flags.add_argument("--sparsity", type=float, default=0, help="For wide, in blocks of 4.")
    flags.add_argument(
        "--sentences",
        type=Path,
        default=Path(__file__).parents[1] / "docs/concepts.md",
        help="A header and then one sentence a line, as in the dev.tsv of GLUE's SST-2.",
    )
    flags.add_argument("--avx2", action="store_true", help="Hide newer instructions. Linux only.")
    flags.add_argument("--plot", type=Path, help="Only draw speed against sparsity, to this file.")
    args = flags.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        args.folder = args.folder or Path(temporary)
        args.folder.mkdir(parents=True, exist_ok=True)
        if args.avx2:
            sys.exit(with_only_avx2(args.folder))
        for part in [plot] if args.plot else map(PARTS.get, args.only):
            part(args)


if __name__ == "__main__":
    main()
