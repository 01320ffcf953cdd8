"""Run by the launcher: trains each recipe of a JSON list in turn, while one rank may be unable to write large files."""

import json
import os
import resource
import sys
from pathlib import Path

from torch import distributed

import rlhf
from rlhf.trainer import snapshot, weights

# As with a large model, the ranks still have gathers to make when a write fails.
snapshot.FILE_BYTES = weights.FILE_BYTES = 2**15
weights.BUCKET_BYTES = 2**12

attempts, rank = Path(sys.argv[-1]), int(os.environ["RANK"])
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
for settings, full_rank in json.loads(attempts.read_text()):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]) if rank == full_rank else limits)
    try:
        rlhf.train(settings)
    except rlhf.RunError as error:
        run = Path(settings["output_dir"])
        folders = [path.name for path in sorted([*run.glob("checkpoints/*"), *run.glob("model*")])]
        with attempts.with_name(f"failures-{rank}.jsonl").open("a") as file:
            print(json.dumps({"error": str(error), "folders": folders}), file=file)
        distributed.barrier()  # so that the next attempt changes no folder before every rank has looked
