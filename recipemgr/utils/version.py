"""The version of recipemgr, and the check of a stored format's version."""

from __future__ import annotations

from recipemgr.errors import UserError

__version__ = "0.2.0"


def check_version(what: object, found: object, newest: int) -> None:
    """Refuse stored data, named by ``what``, whose format is newer than this release reads."""
    if not (str(found).isdecimal() and int(str(found)) <= newest):
        raise UserError(
            f"{what} has format version {found}, but this recipemgr reads up to {newest}: "
            "upgrade recipemgr"
        )
