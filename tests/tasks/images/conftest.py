import pytest

from tests.tasks.images.runs import DIGITS, PRUNE_QUANTIZE, command


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The folder of an unbroken run that prunes and quantizes. Tests only read it."""
    folder = tmp_path_factory.mktemp("finished")
    done = command("train", *DIGITS, *PRUNE_QUANTIZE, "--output-dir", folder)
    assert done.status == 0, done.err
    return folder
