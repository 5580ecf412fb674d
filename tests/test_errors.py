"""Text from a user's files stays text in every message."""

import pytest

from recipemgr.errors import RecipeError, UserError, warn

NAME, SHOWN = "café\x1b[2J\r\u202e.png", "café\\x1b[2J\\r\\u202e.png"


@pytest.mark.parametrize("kind", [UserError, RecipeError])
def test_an_error_escapes_control_characters(kind):
    assert str(kind(f"cannot read {NAME}")) == f"cannot read {SHOWN}"


def test_a_warning_escapes_control_characters():
    with pytest.warns(UserWarning) as caught:
        warn(f"skipped:\n{NAME}")
    assert str(caught[0].message) == f"skipped:\n{SHOWN}"
