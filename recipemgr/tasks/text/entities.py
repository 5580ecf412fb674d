"""Joining the tags of tokens, such as ``B-PER`` and ``I-PER``, into entities."""

from __future__ import annotations

from collections.abc import Sequence

Entity = tuple[str, int, int]  # its kind, its first token, and the token after its last


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """Join each run of one kind, which a ``B-`` starts anew. The kind ``O`` is no entity."""
    kinds = [tag[2:] if tag.startswith(("B-", "I-")) else tag for tag in tags]
    starts = [
        place
        for place, tag in enumerate(tags)
        if place == 0 or tag.startswith("B-") or kinds[place] != kinds[place - 1]
    ]
    runs = zip(starts, [*starts[1:], len(tags)], strict=False)
    return [
        (tags[start].split("-", 1)[-1], start, stop) for start, stop in runs if kinds[start] != "O"
    ]
