"""An epoch of Lightning with the callback and an empty schedule, against one without it.

A whole `fit` is timed, with its logger and its checkpoint.
"""

from __future__ import annotations

import logging
import tempfile
import warnings
from functools import partial

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.train_parity import BATCH_SIZE, EMPTY_SCHEDULE, RATE
from recipemgr.adapters.lightning import RecipeCallback
from recipemgr.adapters.torchvision import build_model, load_dataset

ROUNDS = 21
# LeNet's steps are so short that any overhead shows, and batches made ahead hide none of it.
BATCHES = {"lenet_300_100": 500, "small_cnn": 40}

Batch = tuple[Tensor, Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, arch_key: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = build_model(arch_key, 10, shape=(1, 28, 28))
        self.losses: list[Tensor] = []

    def training_step(self, batch: Batch) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.detach())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), RATE, momentum=0.9, weight_decay=1e-4)


def epoch(arch_key: str, batches: list[Batch], device: torch.device, recipe: bool) -> list[float]:
    model = Classifier(arch_key)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            callbacks=[RecipeCallback(EMPTY_SCHEDULE)] if recipe else [],
            max_epochs=1,
            accelerator=device.type,
            devices=1,
            deterministic=device.type != "cpu",
            logger=CSVLogger(folder),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return torch.stack(model.losses).tolist()


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    data = load_dataset("fashion-mnist")
    pixels, labels = data.train[: BATCH_SIZE * max(BATCHES.values())]
    images = (pixels / 255 - data.mean[0]) / data.std[0]
    batches = list(zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))

    for arch_key, count in BATCHES.items():
        run = partial(epoch, arch_key, batches[:count], device)
        same = sum(a == b for a, b in zip(run(True), run(False), strict=True))
        report(f"{arch_key}: losses equal bit for bit", f"{same} of {count}", "all", same == count)

        contenders = {"with": partial(run, True), "without": partial(run, False)}
        seconds = interleaved(contenders, ROUNDS, device)
        cost = ratio(seconds["with"], seconds["without"])
        what = f"{arch_key}: time, against {Spread.of(seconds['without']).median:.1f} s without"
        report(what, cost, "at most 1.05", cost.median <= 1.05)


if __name__ == "__main__":
    main()
