"""The modifiers: each tag of a recipe is a class here, with its fields as keywords."""

import importlib
import pkgutil

from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import REGISTRY, Modifier, register
from recipemgr.modifiers.scored import register_score

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
globals().update(REGISTRY)

__all__ = ["Action", "Context", "Modifier", "register", "register_score"]
