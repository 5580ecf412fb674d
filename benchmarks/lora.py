"""How much of what LoRA learns on a sparse language model is left after each way of merging.

Prunes the model to 50% by magnitude, trains adapters for 24 steps on WikiText-2's valid.txt,
and measures the perplexity on the first 2 windows of 512 tokens of test.txt.
"""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.measure import parser
from recipemgr import ScheduledModifierManager, sparsity_report
from recipemgr.adapters.transformers import merge_lora

RECIPE = """
- !GMPruningModifier
  params: ['re:.*_proj.weight']
  init_sparsity: 0.5
  final_sparsity: 0.5
  start_epoch: 0
  end_epoch: 0
  update_frequency: 1
"""


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("data", type=Path, help="the folder of WikiText-2")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = flags.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def windows(file: str, count: int, length: int) -> torch.Tensor:
        text = (options.data / file).read_text(encoding="utf-8")[: 10 * count * length]
        tokens = tokenizer(text, add_special_tokens=False).input_ids[: count * length]
        return torch.tensor(tokens).view(count, length)

    train, test = windows("valid.txt", 24, 256), windows("test.txt", 2, 512).to(options.device)

    @torch.no_grad()
    def show(name: str, model: torch.nn.Module) -> None:
        perplexity = model.eval()(input_ids=test, labels=test).loss.exp()
        print(f"| {name} | {perplexity:.2f} | {sparsity_report(model).sparsity:.1%} |", flush=True)

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    manager = ScheduledModifierManager.from_yaml(RECIPE)
    manager.apply(base.to(options.device))
    show("Pruned", base)

    model = get_peft_model(base, LoraConfig(lora_alpha=16, target_modules="all-linear"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=1e-3,
            save_strategy="no",
            use_cpu=options.device.type == "cpu",
        )
        data = [{"input_ids": window, "labels": window} for window in train]
        transformers.Trainer(model, arguments, train_dataset=data).train()

    merged = copy.deepcopy(model).base_model.merge_and_unload()  # peft's own, which we replace
    show("`merge_and_unload`", merged)
    manager.apply_masks(merged)
    show("`merge_and_unload`, then `apply_masks`", merged)
    show("`merge_lora`", merge_lora(model))


if __name__ == "__main__":
    main()
