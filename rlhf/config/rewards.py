"""One entry of the `rewards` list."""

from rlhf.config.section import Section


class RewardConfig(Section):
    verifier: str | None = None
    """A verifier of the reward service."""
    url: str | None = None
    """Where it is served; if null, a server is started for the run."""
    function: str | None = None
    """A Python function, as `file.py:name`."""
    weight: float = 1.0
    """Its weight in the sum."""
