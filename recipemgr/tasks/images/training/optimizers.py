"""The optimizer that the flags describe, and its learning rate where no recipe sets one."""

from __future__ import annotations

import math

import torch
from torch import nn
from torch.optim import Optimizer

from recipemgr.errors import UserError
from recipemgr.model.layers import RunningNorm
from recipemgr.model.relative_adam import RelativeAdamW
from recipemgr.tasks.images.flags import Flags

_NORMS = (RunningNorm, nn.LayerNorm, nn.GroupNorm)
_WARM_UP = 0.1  # the part of a onecycle run in which the rate rises
_EMBEDDINGS = ("class_token", "pos_embedding", "relative_position_bias_table")


def build_optimizer(model: nn.Module, flags: Flags) -> Optimizer:
    """One parameter group for each weight decay, with that of ``weight_decay`` first."""
    by_decay: dict[float, list[nn.Parameter]] = {flags.weight_decay: []}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            by_decay.setdefault(_decay(module, name, flags), []).append(param)
    groups = [{"params": params, "weight_decay": d} for d, params in by_decay.items() if params]
    rate = _base_rate(flags)
    if flags.opt == "relative_adamw":
        params = list(model.parameters())
        left = {param: 1 - (place + 1) / len(params) for place, param in enumerate(params)}
        factors = {param: flags.lr_layer_decay**share for param, share in left.items()}
        return RelativeAdamW(groups, rate, factors=factors)
    if flags.opt == "rmsprop":  # torchvision's constants
        return torch.optim.RMSprop(groups, rate, alpha=0.9, eps=0.0316, momentum=flags.momentum)
    if flags.opt in ("adam", "adamw"):
        return (torch.optim.Adam if flags.opt == "adam" else torch.optim.AdamW)(groups, rate)
    nesterov = flags.opt == "sgd_nesterov"
    if nesterov and not flags.momentum:
        raise UserError("must be above 0 for sgd_nesterov", setting="momentum")
    return torch.optim.SGD(groups, rate, flags.momentum, nesterov=nesterov)


def _decay(module: nn.Module, name: str, flags: Flags) -> float:
    for applies, decay in (
        (name == "bias", flags.bias_weight_decay),
        (name in _EMBEDDINGS, flags.transformer_embedding_decay),
        (isinstance(module, _NORMS), flags.norm_weight_decay),
    ):
        if applies and decay is not None:
            return decay
    return flags.weight_decay


def _base_rate(flags: Flags) -> float:
    if flags.lr is not None:
        return flags.lr
    return 0.1 if flags.opt.startswith("sgd") else 0.02 if flags.opt == "relative_adamw" else 0.001


def rate_at(step: int, steps_per_epoch: int, epochs: int, flags: Flags) -> float:
    """Compute the rate of a step. All schedules but onecycle are torch's, stepped once an epoch."""
    rate, warmup, start = _base_rate(flags), flags.lr_warmup_epochs, flags.lr_warmup_decay
    if flags.lr_scheduler == "onecycle":
        done = (step + 0.5) / (steps_per_epoch * epochs)
        rise = warmup / epochs or _WARM_UP
        return rate * min(done / rise, 1) * (1 + math.cos(math.pi * done)) / 2
    epoch = step // steps_per_epoch
    if epoch < warmup:
        rise = epoch / warmup if flags.lr_warmup_method == "linear" else 0
        return rate * (start + (1 - start) * rise)
    epoch -= warmup
    if flags.lr_scheduler == "cosineannealinglr":
        left = (1 + math.cos(math.pi * epoch / (epochs - warmup))) / 2
        return flags.lr_min + (rate - flags.lr_min) * left
    decays = epoch // flags.lr_step_size if flags.lr_scheduler == "steplr" else epoch
    return rate * flags.lr_gamma**decays
