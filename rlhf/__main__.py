"""`python -m rlhf`, and any command under the launcher: `deepspeed --module rlhf eval RECIPE`."""

import sys

from rlhf.cli import main

if __name__ == "__main__":  # a process that a user's code spawns imports this file too
    sys.exit(main())
