"""`python -m rlhf`, and any command under the launcher: `deepspeed --module rlhf eval RECIPE`."""

import sys

from rlhf.cli import main

sys.exit(main())
