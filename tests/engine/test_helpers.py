import os

import pytest

from recipemgr.engine.runtime.helpers import Helpers


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinities")
def test_a_helper_has_the_callers_cores_but_one_and_the_caller_keeps_them_all():
    allowed = os.sched_getaffinity(0)
    with Helpers(1) as helpers:
        helpers.submit(int).result()

        cores = helpers.submit(os.sched_getaffinity, 0).result()

    assert cores <= allowed == os.sched_getaffinity(0)
    assert len(cores) == max(len(allowed) - 1, 1)
