"""Train a small CNN on handwritten digits, dense and then by a recipe, and compare the two."""

import argparse
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from recipemgr import ScheduledModifierManager, export_onnx, save_compact
from recipemgr.adapters.torchvision import evaluate, load_classifier, train
from recipemgr.engine import Engine
from recipemgr.export.runtime import Session, latency

BATCH = 64


def measured(recipe: ScheduledModifierManager, folder: Path, seed: int) -> list[str]:
    """Train, export, and describe the files that one would deploy."""
    result = train(
        recipe=recipe,
        dataset="digits",
        arch_key="small_cnn",
        seed=seed,
        output_dir=folder,
        overwrite=True,
    )
    classifier = load_classifier(folder / "checkpoint.pth")
    onnx, compact = folder / "model.onnx", folder / "model.safetensors"
    export_onnx(classifier.model, classifier.example_input, onnx)
    save_compact(classifier.model, compact)

    engine, held_out = Engine(onnx), classifier.loader(batch_size=BATCH)
    images, _ = next(iter(held_out))
    return [
        f"{evaluate(engine, held_out).top1:.1f}%",
        f"{result.sparsity:.1%}",
        f"{onnx.stat().st_size / 1000:.0f} kB",
        f"{compact.stat().st_size / 1000:.0f} kB",
        *(f"{latency(runner, images) * 1000:.2f} ms" for runner in (Session(onnx), engine)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/demo"))
    args = parser.parse_args()

    recipe = ScheduledModifierManager.from_yaml("prune-quantize")
    rates_only = ScheduledModifierManager(recipe.learning_rate_modifiers)
    headings = ("top-1", "sparsity", "ONNX", "compact", "ONNX Runtime", "engine")
    table = Table("", *(Column(heading, justify="right") for heading in headings))
    for title, folder, schedule in (
        ("dense", "dense", rates_only),
        ("pruned INT8", "pruned-int8", recipe),
    ):
        print(f"\nTraining the {title} model")
        table.add_row(title, *measured(schedule, args.output_dir / folder, args.seed))

    print(f"\nTop-1 on held-out digits, the files' sizes, and one thread's time for {BATCH} images")
    Console().print(table)


if __name__ == "__main__":
    main()
