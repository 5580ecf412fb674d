"""The modifiers of a one-shot pass share its calibration data."""

from recipemgr import ScheduledModifierManager
from recipemgr.modifiers import Action, Modifier
from tests.toys import MLP


def test_each_modifier_reads_a_generator_from_its_start():
    seen = []

    class Read(Action):
        def one_shot(self):
            batches = self.context.options["calibration_dataloader"]
            seen.append([batch for _, batch in zip(range(self.spec.count), batches, strict=False)])

    class Reader(Modifier):
        count: int

        def attach(self, context):
            return Read(self, context)

    batches = iter(range(9))
    manager = ScheduledModifierManager([Reader(count=2), Reader(count=3)])
    manager.apply(MLP(), calibration_dataloader=batches)
    assert seen == [[0, 1], [0, 1, 2]]
    assert next(batches) == 3
