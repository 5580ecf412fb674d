import pytest
import torch
import transformers

import recipemgr
from recipemgr.adapters.transformers import save_pretrained
from tests.tasks import tiny
from tests.tasks.images.runs import command


@pytest.mark.slow
def test_a_trained_folder_is_exported_for_load(tmp_path):
    folder = tiny.bert(tmp_path / "bert", "ForSequenceClassification", ["bad", "good"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    texts = tiny.sentences(4)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, return_tensors="pt"
    )
    recipemgr.ScheduledModifierManager.from_yaml("int8").apply(
        model, calibration_dataloader=[batch]
    )
    save_pretrained(model, folder)
    arguments = ("export", folder, "--dataset-path", tiny.lines(tmp_path / "a.txt", texts))
    assert "quantized" in command(*arguments).out
    scores = [answer["score"] for answer in recipemgr.load(folder / "exported")(texts)]
    with torch.no_grad():
        assert scores == pytest.approx(model(**batch).logits.softmax(1).amax(1).tolist(), abs=0.02)
    assert "exists" in command(*arguments).err
