"""Tiny real models, text for them, and a Trainer."""

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch.nn.functional import pad

WORDS = 32
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
IDS = torch.arange(2, 14).view(2, 6)


def llama(seed=0, layers=1, **options):
    torch.manual_seed(seed)
    config = hf.LlamaConfig(**SIZES, num_hidden_layers=layers, initializer_range=0.3, **options)
    return hf.LlamaForCausalLM(config).eval()


def bert(seed=0, layers=1, head=hf.BertForSequenceClassification):
    torch.manual_seed(seed)
    config = hf.BertConfig(**SIZES, **NO_DROPOUT, num_hidden_layers=layers, initializer_range=0.3)
    return head(config).eval()


def lora(model):
    is_bert = hasattr(model, "bert")
    task, layer = ("SEQ_CLS", "query") if is_bert else ("CAUSAL_LM", "q_proj")
    return get_peft_model(model, LoraConfig(r=2, target_modules=[layer], task_type=task))


def texts(count=8, classes=False, length=8):
    """Examples of 3 to 7 tokens, padded to ``length``."""
    generator, examples = torch.Generator().manual_seed(0), []
    for index in range(count):
        ids = torch.randint(2, WORDS, (3 + index % 5,), generator=generator)
        padding = (0, length - len(ids))
        labels = ids[0] % 2 if classes else pad(ids, padding, value=-100)
        mask = pad(torch.ones_like(ids), padding)
        examples.append({"input_ids": pad(ids, padding), "attention_mask": mask, "labels": labels})
    return examples


def trainer_for(model, folder, *callbacks, data=None, kind=hf.Trainer, **flags):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = hf.TrainingArguments(folder, **quiet | {"max_steps": 2} | flags)
    data = data or texts()
    return kind(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits
