"""Run by the launcher: trains each recipe of a JSON list in turn."""

import json
import sys
from pathlib import Path

import rlhf

for settings in json.loads(Path(sys.argv[-1]).read_text()):
    rlhf.train(rlhf.load_recipe(settings))
