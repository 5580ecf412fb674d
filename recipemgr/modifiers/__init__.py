"""The modifiers: each tag of a recipe is a class here, with its fields as keywords."""

from recipemgr.modifiers.acdc import ACDCPruningModifier
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.constant import ConstantPruningModifier
from recipemgr.modifiers.distillation import DistillationModifier
from recipemgr.modifiers.distillation_layers import PerLayerDistillationModifier
from recipemgr.modifiers.gradual import (
    GlobalMagnitudePruningModifier,
    GMPruningModifier,
    MagnitudePruningModifier,
)
from recipemgr.modifiers.layers import LayerPruningModifier
from recipemgr.modifiers.logging import SparsificationLoggingModifier
from recipemgr.modifiers.movement import MovementPruningModifier
from recipemgr.modifiers.params import GradualParamModifier, SetParamModifier
from recipemgr.modifiers.quantization import QuantizationModifier
from recipemgr.modifiers.rates import (
    LearningRateFunctionModifier,
    LearningRateModifier,
    SetLearningRateModifier,
    SetWeightDecayModifier,
)
from recipemgr.modifiers.rigl import RigLPruningModifier
from recipemgr.modifiers.scored import register_score
from recipemgr.modifiers.second_order import MFACPruningModifier, OBSPruningModifier
from recipemgr.modifiers.structured import StructuredPruningModifier
from recipemgr.modifiers.topkast import TopKASTPruningModifier
from recipemgr.modifiers.training import EpochRangeModifier, TrainableParamsModifier

__all__ = [
    "ACDCPruningModifier",
    "Action",
    "ConstantPruningModifier",
    "Context",
    "DistillationModifier",
    "EpochRangeModifier",
    "GMPruningModifier",
    "GlobalMagnitudePruningModifier",
    "GradualParamModifier",
    "LayerPruningModifier",
    "LearningRateFunctionModifier",
    "LearningRateModifier",
    "MFACPruningModifier",
    "MagnitudePruningModifier",
    "Modifier",
    "MovementPruningModifier",
    "OBSPruningModifier",
    "PerLayerDistillationModifier",
    "QuantizationModifier",
    "RigLPruningModifier",
    "SetLearningRateModifier",
    "SetParamModifier",
    "SetWeightDecayModifier",
    "SparsificationLoggingModifier",
    "StructuredPruningModifier",
    "TopKASTPruningModifier",
    "TrainableParamsModifier",
    "register",
    "register_score",
]
