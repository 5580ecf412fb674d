"""The onnx package's own cases, for the operators that the engine takes over."""

import contextlib
import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases

from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.lowering import RULES
from recipemgr.engine.runtime.programs import Program
from tests.engine.graphs import plan_of, run_plan

OPERATORS = sorted({*RULES, "QLinearConv", "QLinearMatMul"})
# None of their cases is of a kind that we take. The other tests have those kinds.
LEFT_TO_THE_RUNTIME = {"Cast", "Gather", "Resize"}


def cases_of(operator):
    """Importing an operator's module makes its cases."""
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(cases.__path__):
            if module.name.replace("_", "") in (
                operator.lower(),
                operator.lower().replace("ization", ""),
                operator.lower().replace("alization", ""),
            ):
                importlib.import_module(f"{cases.__name__}.{module.name}")
    return [
        c for c in cases._NodeTestCases if [n.op_type for n in c.model.graph.node] == [operator]
    ]


def with_constants(case):
    """The cases feed weights and axes as inputs, where a model has constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    first, *others = zip(model.graph.input, case.data_sets[0][0], strict=True)
    for value, array in others:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    if model.graph.node[0].op_type == "LayerNormalization":  # only training uses its statistics
        del model.graph.output[1:], model.graph.node[0].output[1:]
    return model, {first[0].name: np.asarray(first[1])}


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_cases_that_the_engine_takes_hold(operator):
    taken = 0
    for case in cases_of(operator):
        if not all(isinstance(array, np.ndarray | np.generic) for array in case.data_sets[0][0]):
            continue
        if re.match(r"test_qlinearmatmul_.D_int8", case.name) and onnx.__version__ < "1.22":
            continue  # its expected values wrap around, where the standard says that they saturate
        model, feeds = with_constants(case)
        with contextlib.suppress(Unsupported):
            plan = plan_of(model, feeds)
            if [type(stage) for stage in plan.stages] != [Program]:
                continue
            taken += 1
            for ours, expected in zip(
                run_plan(plan, model, feeds), case.data_sets[0][1], strict=False
            ):
                assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), case.name
                np.testing.assert_allclose(ours, expected, case.rtol, 1e-6, err_msg=case.name)

    assert taken or operator in LEFT_TO_THE_RUNTIME
