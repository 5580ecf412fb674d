"""What each field means, for the schema and the manual, where its spec does not say."""

from __future__ import annotations

from recipemgr.modifiers.base import REGISTRY
from recipemgr.modifiers.pruning.pruner import PruningModifier

_NO_EFFECT = "Accepted, with no effect."

_FIELDS = {
    "start_epoch": "When it starts. -1 is from the beginning.",
    "end_epoch": "When it ends. -1 is never.",
    "update_frequency": "Epochs between updates. -1 is every step.",
    "params": "Parameter names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`.",
    "params_strict": "Whether an entry that matches nothing is an error.",
    "param_groups": "Indices of the optimizer's groups. Null is all.",
    "inter_func": "The shape of the ramp.",
    # Training
    "learning_rate": "The rate to set.",
    "weight_decay": "The weight decay to set.",
    "lr_func": "The shape of the curve.",
    "init_lr": "The rate at the start.",
    "final_lr": "The rate at the end, and at the end of each cycle.",
    "cycle_epochs": "The length of a cycle of `cyclic_linear`.",
    "lr_class": "The scheduler to follow.",
    "lr_kwargs": "Its arguments, in epochs.",
    "trainable": "False freezes the parameters, and true thaws them.",
    "val": "Nested lists of the parameter's shape.",
    "init_val": "The value at the start, as nested lists.",
    "final_val": "The value at the end.",
    # Pruning
    "init_sparsity": "The fraction pruned at the start. `__FROM_PARAM__` is each tensor's own.",
    "final_sparsity": "The fraction pruned at the end, or a map from fractions to `params`.",
    "leave_enabled": "Whether the last mask is held after the end. If not, weights grow back.",
    "mask_type": "The unit that is pruned.",
    "global_sparsity": "Whether all tensors are ranked together, or each alone.",
    "compression_sparsity": "The fraction pruned in the sparse phases.",
    "momentum_buffer_reset": "Whether momentum is cleared when a dense phase begins.",
    "forward_sparsity": "The fraction of weights that the forward pass does not see.",
    "backward_sparsity": "The fraction that gradients do not reach: no more than the forward one.",
    "active_weight_decay": "The decay of the weights that gradients reach.",
    "sparsity_strategy": "How the sparsity is shared out between tensors.",
    "init_update_fraction": "The share of its weights that a tensor swaps at the first update.",
    "num_grads": "The gradient samples of one update.",
    "grad_sampler_kwargs": "What the sampler's `data_loader_builder` receives.",
    "damp": "Added to the diagonal of the Fisher matrix.",
    "fisher_block_size": "The weights in a block of the Fisher matrix.",
    "num_recomputations": "The equal rises that an update is split into, each with new samples.",
    "use_gradient_buffering": "Whether the samples are the latest training gradients.",
    "layers": "The names of the modules to remove.",
    # Distillation
    "hardness": "The teacher's share of the loss.",
    "temperature": "What the logits are divided by.",
    "distill_output_keys": "The keys or indices of the outputs to compare. Null is all.",
    "teacher_input_keys": "The inputs that the teacher gets. Null is all.",
    "gain": "The weight of the layers' term in the loss.",
    "normalize": "Whether each layer's error is divided by the teacher's mean square.",
    "student_layer_names": "Paired in order with the teacher's. Null is every Conv2d and Linear.",
    "teacher_layer_names": "By default the student's names.",
    "project_features": "Whether a trained linear map turns student channels into the teacher's.",
    "epsilon": "Added to the divisor of `normalize`.",
    **dict.fromkeys(("constant_logging", "phased", "score_type"), _NO_EFFECT),
    **dict.fromkeys(("grads_device", "num_pages", "available_devices"), _NO_EFFECT),
}
_EXCEPTIONS = {
    ("ACDCPruningModifier", "update_frequency"): "The length of a phase, in epochs.",
    ("MFACPruningModifier", "num_grads"): "The samples of one update, or a map from sparsities.",
    ("QuantizationModifier", "end_epoch"): "Must be -1: quantization stays on.",
    ("RigLPruningModifier", "final_sparsity"): "The fraction pruned, from the start on.",
    ("RigLPruningModifier", "global_sparsity"): _NO_EFFECT,
    ("RigLPruningModifier", "momentum_buffer_reset"): "Whether pruned weights' moments stay zero.",
    ("StructuredPruningModifier", "param_groups"): "Lists of names that lose the same channels.",
}
_UPDATING = ("GradualParamModifier", "SparsificationLoggingModifier")


def meaning(tag: str, field: str) -> str | None:
    if tag not in REGISTRY:
        return None
    updates = issubclass(REGISTRY[tag], PruningModifier) or tag in _UPDATING
    if (field == "update_frequency" and not updates) or (
        field == "end_epoch" and REGISTRY[tag].ignores_end
    ):
        return _NO_EFFECT
    return _EXCEPTIONS.get((tag, field)) or _FIELDS.get(field)
