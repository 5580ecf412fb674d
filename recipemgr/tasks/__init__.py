"""What the commands work on: one table of tasks, each of which has a file of its own."""

from __future__ import annotations

import pkgutil

from recipemgr.errors import UserError, nearest
from recipemgr.tasks.base import Task

# Each is imported when it is used. A model gets the first one that recognizes its files.
TASKS = {
    "reranking": "text.reranking:Reranking",
    "text-embedding": "text.embedding:TextEmbedding",
    "text-classification": "text.classification:TextClassification",
    "token-classification": "text.token_classification:TokenClassification",
    "image-embedding": "images.embedding:ImageEmbedding",
    "image-classification": "images.classification:ImageClassification",
}


def task_named(name: str) -> type[Task]:
    """Import a task of the table, or say which tasks there are."""
    if name not in TASKS:
        problem = f"there is no task called {name!r}, only {', '.join(TASKS)}"
        raise UserError(problem, suggestion=nearest(name, TASKS), setting="task")
    task: type[Task] = pkgutil.resolve_name(f"{__name__}.{TASKS[name]}")
    return task
