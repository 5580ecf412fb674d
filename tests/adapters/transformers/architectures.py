"""A tiny random model of each of many architectures, and an input for it."""

import inspect

import torch
import transformers as hf

TEXT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
TIED = DECODER | {"tie_word_embeddings": True}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
T5 = {"vocab_size": 50, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 2, "num_heads": 2}
BART = {"vocab_size": 50, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{field}": size
    for side in ("encoder", "decoder")
    for field, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
TOWERS = {"text_config": TEXT, "vision_config": VISION}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 32, "num_experts": 2}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}

ARCHITECTURES = {
    "AlbertForMaskedLM": TEXT | {"embedding_size": 16},
    "BartForConditionalGeneration": BART,
    "BertForMaskedLM": TEXT,
    "BertForSequenceClassification": TEXT,
    "BloomForCausalLM": TEXT,
    "CLIPModel": TOWERS | {"projection_dim": 16},
    "ConvNextForImageClassification": STAGES | {"num_stages": 2},
    "DebertaV2ForTokenClassification": TEXT,
    "Dinov2Model": VISION,
    "DistilBertForMaskedLM": TEXT | {"hidden_dim": 32},
    "ElectraForQuestionAnswering": TEXT | {"embedding_size": 16},
    "FalconForCausalLM": TEXT,
    "FalconMambaForCausalLM": TEXT | {"state_size": 4, "time_step_rank": 16},
    "Gemma2ForCausalLM": TIED,
    "GPT2LMHeadModel": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": TIED,
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 49,
    },
    "MambaForCausalLM": TEXT | {"state_size": 4, "time_step_rank": 16},
    "MarianMTModel": BART,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 2},
    "ModernBertForMaskedLM": TEXT,
    "MPNetModel": TEXT,
    "OPTForCausalLM": TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "Phi3ForCausalLM": DECODER,
    "Qwen2MoeForCausalLM": DECODER | EXPERTS | {"shared_expert_intermediate_size": 32},
    "Qwen3ForCausalLM": TIED,
    "ResNetForImageClassification": STAGES | {"embedding_size": 16},
    "RobertaForSequenceClassification": TEXT,
    "SiglipModel": TOWERS,
    "SwinForImageClassification": {
        "image_size": 16,
        "embed_dim": 16,
        "depths": [1, 1],
        "num_heads": [1, 2],
        "window_size": 2,
    },
    "T5EncoderModel": T5,
    "T5ForConditionalGeneration": T5,
    "ViTForImageClassification": VISION,
    "WhisperForConditionalGeneration": BART | {"num_mel_bins": 16, "max_source_positions": 4},
}


def build(name, **changes):
    """The model, with weights that are large enough for each layer to matter, and its input."""
    torch.manual_seed(0)
    kind = getattr(hf, name)
    model = kind(kind.config_class(**ARCHITECTURES[name] | changes)).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model, inputs_for(model)


def inputs_for(model):
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 49, (2, 6), generator=random)
    if hasattr(model.config, "image_token_index"):
        tokens[:, :4] = model.config.image_token_index
    known = {
        "input_ids": tokens,
        "decoder_input_ids": tokens,
        "pixel_values": torch.randn(2, 3, 16, 16, generator=random),
        "input_features": torch.randn(2, 16, 8, generator=random),
    }
    taken = inspect.signature(type(model).forward).parameters
    return {name: value for name, value in known.items() if name in taken}


def output(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]
