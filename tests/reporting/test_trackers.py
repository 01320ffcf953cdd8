"""What the trackers make of the names that users' data gives to metrics."""

from contextlib import ExitStack

import pytest

from rlhf import load_recipe
from rlhf.reporting.trackers import open_trackers


@pytest.mark.integration
def test_tensorboard_takes_any_name_of_a_source(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shown = {"openai/gsm8k": "openai/gsm8k", "a//b@1 <i>é": "a//b@1 <i>é", "\x1b[2J\udc80": r"\x1b[2J\udc80"}
    with ExitStack() as stack:
        [log] = open_trackers(load_recipe("quickstart", ["trackers=[tensorboard]"]), tmp_path, 0, stack)
        log(1, {f"source/{name}/share": 0.25 for name in shown}, {})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [events.Scalars(f"source/{name}/share")[0].value for name in shown.values()] == [0.25] * 3
