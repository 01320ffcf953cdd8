"""`deepspeed --module rlhf.train RECIPE [key=value ...]`: `rlhf train` on each of the launcher's ranks."""

import sys

from rlhf.cli import main

if __name__ == "__main__":
    # The launcher also gives the local rank in the environment.
    sys.exit(main(["train", *(word for word in sys.argv[1:] if not word.startswith("--local_rank="))]))
