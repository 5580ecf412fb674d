import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recipemgr.adapters.torchvision import evaluate, load_classifier
from recipemgr.quantization import is_quantizer_key
from tests.tasks.images.runs import assert_same, metrics, saved


def torchrun(*args):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2")
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    done = subprocess.run(
        [sys.executable, *launcher, *loopback, *map(str, args)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_ranks_agree_count_each_image_once_and_resume(tmp_path):
    shown = torchrun(Path(__file__).with_name("rank.py"), tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert first["losses"] != second["losses"]
    assert any(map(is_quantizer_key, first["weights"]))
    assert_same(first["weights"], second["weights"])
    assert shown.count("epoch 3/3") == 1
    assert len(metrics(tmp_path, "epoch")) == 3

    report, found = json.loads((tmp_path / "report.json").read_text()), load_classifier(tmp_path)
    alone = evaluate(found.model, found.loader(batch_size=50))
    assert (report["val_images"], report["sparsity"], report["quantized"]) == (359, 0.9, True)
    assert first["top1"] == second["top1"] == alone.top1

    early, again = tmp_path / "checkpoint-best-dense.pth", tmp_path / "again"
    torchrun("-m", "recipemgr", "train", "--resume", early, "--output-dir", again)
    assert_same(saved(again)["state_dict"], first["weights"])
