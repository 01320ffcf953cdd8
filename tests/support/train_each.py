"""Run by the launcher: trains each recipe of a JSON list in turn, with ZeRO-3 releasing and prefetching."""

import json
import sys
from pathlib import Path

import rlhf
from tests.support.small_zero import shrink_thresholds

shrink_thresholds()
for settings in json.loads(Path(sys.argv[-1]).read_text()):
    rlhf.train(rlhf.load_recipe(settings))
