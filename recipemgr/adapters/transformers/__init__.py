"""Recipes in the ``Trainer`` of Transformers, and Hugging Face folders that stay compressed."""

from recipemgr.errors import require

require("transformers", "transformers")

from recipemgr.adapters.transformers.callback import RecipeCallback  # noqa: E402
from recipemgr.adapters.transformers.loading import load_pretrained  # noqa: E402
from recipemgr.adapters.transformers.lora import merge_lora  # noqa: E402
from recipemgr.adapters.transformers.saving import save_pretrained  # noqa: E402

__all__ = ["RecipeCallback", "load_pretrained", "merge_lora", "save_pretrained"]
