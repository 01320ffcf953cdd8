"""`deepspeed --module rlhf.train RECIPE [key=value ...]`: `rlhf train` on each of the launcher's ranks."""

import sys

from rlhf.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
