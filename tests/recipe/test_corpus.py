"""SparseML's own recipes read as SparseML read them. They are kept beside the repository."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from recipemgr import RecipeError, ScheduledModifierManager

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
if not (CORPUS / "index.json").is_file():
    pytest.skip("there is no corpus beside the repository", allow_module_level=True)
INDEX = json.loads((CORPUS / "index.json").read_text(encoding="utf-8"))

pytestmark = pytest.mark.filterwarnings("ignore:.*repeats the key")


@pytest.mark.parametrize("name", INDEX)
def test_it_reads_as_the_index_says(name):
    expected = INDEX[name]
    if not expected["loads"]:
        with pytest.raises(RecipeError, match=expected["error_names"]):
            ScheduledModifierManager.from_yaml(CORPUS / name)
        return
    manager = ScheduledModifierManager.from_yaml(CORPUS / name)
    printed = str(manager)
    assert (manager.min_epochs, manager.max_epochs) == (
        expected["min_epochs"],
        expected["max_epochs"],
    )
    assert Counter(re.findall(r"^\s*- !(\w+)", printed, re.MULTILINE)) == expected["modifiers"]
    reloaded = ScheduledModifierManager.from_yaml(printed)
    assert reloaded.modifiers == manager.modifiers
    assert str(reloaded) == printed
