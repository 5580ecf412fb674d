"""The modifiers: each tag of a recipe is a class here, with its fields as keywords."""

from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register

__all__ = ["Action", "Context", "Modifier", "register"]
