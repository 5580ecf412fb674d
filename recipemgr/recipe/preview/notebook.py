"""What a manager shows in a notebook."""

from __future__ import annotations

import base64
import io

from recipemgr.errors import MissingExtraError
from recipemgr.recipe import Recipe
from recipemgr.recipe.preview import overview
from recipemgr.recipe.preview.plot import figure
from recipemgr.recipe.run.forecast.timeline import Timeline, timeline
from recipemgr.utils.table import paragraph


def recipe_html(recipe: Recipe) -> str:
    plan = timeline(recipe)
    parts = [paragraph(overview.heading(plan)), _picture(plan), overview.table(plan).html()]
    return "".join([*parts, *map(paragraph, overview.legend(plan))])


def _picture(plan: Timeline) -> str:
    png = io.BytesIO()
    try:
        figure(plan).savefig(png, format="png", dpi=90)
    except MissingExtraError as error:
        return paragraph(f"No plot: {error}")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img alt="Learning rate, sparsity and phases by epoch" src="{source}">'
