"""``recipemgr plan``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from recipemgr.cli._options import AsJson, RecipeArgs, RecipeName, print_json


def plan(
    recipe: RecipeName,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw it into a .png, .svg or .pdf file.")
    ] = None,
    steps_per_epoch: Annotated[
        float | None, typer.Option(help="By default the recipe's, or 100.")
    ] = None,
    rescale_epochs: Annotated[
        float | None, typer.Option(help="Fit the recipe into this many epochs.")
    ] = None,
    recipe_args: RecipeArgs = None,
    as_json: AsJson = False,
) -> None:
    """Show a recipe's rates, sparsities and phases over the epochs."""
    from recipemgr.recipe import load, rescale
    from recipemgr.recipe.preview import overview
    from recipemgr.recipe.preview.plot import save_plot
    from recipemgr.recipe.run.forecast.timeline import timeline
    from recipemgr.utils.text import one_line

    loaded = load(recipe, recipe_args)
    if rescale_epochs is not None:
        loaded = rescale(loaded, rescale_epochs)
    planned = timeline(loaded, steps_per_epoch)
    if plot is not None:
        save_plot(planned, plot.expanduser())
    if as_json:
        print_json(overview.as_data(planned))
    else:
        legend = "\n".join(map(one_line, overview.legend(planned)))
        print(
            *filter(None, (overview.heading(planned), overview.table(planned), legend)), sep="\n\n"
        )
