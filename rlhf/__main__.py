"""`python -m rlhf`, and any command under the launcher: `deepspeed --module rlhf eval RECIPE`."""

import sys

from rlhf.cli import main

sys.exit(main([word for word in sys.argv[1:] if not word.startswith("--local_rank=")]))
