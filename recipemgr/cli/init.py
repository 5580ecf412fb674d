"""``recipemgr init``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recipemgr.cli._options import (
    ArchKey,
    AsJson,
    Factory,
    NumClasses,
    build_named_model,
    print_json,
)
from recipemgr.errors import UserError, printable
from recipemgr.utils.files import replacing

if TYPE_CHECKING:
    from recipemgr.adapters.torchvision import Classifier
    from recipemgr.search.eligibility import Layers

_MOST_SPARSITY = 0.999
_SAMPLES = 256


def init(
    arch_key: ArchKey = None,
    model: Factory = None,
    num_classes: NumClasses = None,
    sparsity: Annotated[float, typer.Option(help="Of all prunable weights together.")] = 0.9,
    epochs: Annotated[int, typer.Option(min=1, max=10**6, help="The length of the run.")] = 30,
    quantize: Annotated[bool, typer.Option("--quantize", help="End with INT8 training.")] = False,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="A .yaml file; else it is printed.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace --output.")] = False,
    checkpoint_path: Annotated[
        Path | None,
        typer.Option("--checkpoint-path", "--weights", help="Trained weights to start from."),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Measure each layer's sensitivity on it.")
    ] = None,
    dataset_path: Annotated[Path | None, typer.Option(help="The same, on class folders.")] = None,
    num_samples: Annotated[
        int | None, typer.Option(min=2, help=f"The images to measure on. [default: {_SAMPLES}]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a recipe for a model.

    With weights and a dataset, the sparsity is shared out by each layer's sensitivity.
    """
    measures = dataset is not None or dataset_path is not None
    output = output and output.expanduser()
    if not 0 < sparsity <= _MOST_SPARSITY:
        hint = f"; for {sparsity:g}% write {sparsity / 100:g}" if 1 < sparsity < 100 else ""
        raise UserError(
            f"--sparsity must be above 0 and at most {_MOST_SPARSITY}, not {sparsity:g}{hint}"
        )
    if output and output.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"--output: the name of {output} must end in .yaml or .yml")
    if output and output.exists() and not force:
        raise UserError(f"--output: {output} exists; to replace it, add --force")
    if measures and not checkpoint_path:
        raise UserError("measuring on a dataset needs trained weights: give --checkpoint-path")
    if num_samples and not measures:
        raise UserError("--num-samples needs --dataset or --dataset-path")
    if checkpoint_path and (model or num_classes):
        raise UserError("--checkpoint-path brings its model: leave out --model and --num-classes")

    from recipemgr.model.names import Targets
    from recipemgr.search.draft import draft
    from recipemgr.search.eligibility import sort_layers

    classifier = _classifier(checkpoint_path, arch_key) if checkpoint_path else None
    network = classifier.model if classifier else build_named_model(arch_key, model, num_classes)
    if network is None:
        raise UserError("name the model: give --arch-key, --model or --checkpoint-path")
    targets = Targets(network)
    layers, shares = sort_layers(targets, sparsity), None
    if classifier and measures:
        shares = _measure_sensitivity(
            classifier, layers, sparsity, dataset, dataset_path, num_samples
        )
    trained = classifier is not None
    text = draft(
        targets, layers, sparsity, epochs, quantize=quantize, trained=trained, shares=shares
    )

    if output:
        with replacing(output) as partial:
            partial.write_text(text, encoding="utf-8")
    if as_json:
        dense = [name for names in layers.dense.values() for name in names]
        print_json({"recipe": text, "dense": dense, "sparsities": shares})
    else:
        print(printable(f"Wrote {output}" if output else text.rstrip()))


def _classifier(path: Path, arch_key: str | None) -> Classifier:
    from recipemgr.adapters.torchvision import load_classifier

    return load_classifier(path, arch_key)


def _measure_sensitivity(
    classifier: Classifier,
    layers: Layers,
    sparsity: float,
    dataset: str | None,
    folder: Path | None,
    samples: int | None,
) -> dict[str, float]:
    from rich.console import Console
    from rich.progress import Progress

    from recipemgr.adapters.torchvision import load_dataset
    from recipemgr.search.sensitivity import measurements, share_out

    data = load_dataset(dataset, folder) if dataset and folder else dataset or folder
    batches = [images for images, _ in classifier.loader(data, "train", limit=samples or _SAMPLES)]
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Measuring", total=measurements(layers))
        return share_out(
            classifier.model, layers, sparsity, batches, lambda: progress.advance(task)
        )
