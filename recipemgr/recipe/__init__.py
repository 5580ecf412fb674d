"""Recipes as data: text to variables to validated specs, and back to text."""

from recipemgr.recipe.loading import load, salvage
from recipemgr.recipe.model import Recipe
from recipemgr.recipe.parse.source import bundled_names, read
from recipemgr.recipe.printing import dump
from recipemgr.recipe.retiming import compose, rescale

__all__ = ["Recipe", "bundled_names", "compose", "dump", "load", "read", "rescale", "salvage"]
