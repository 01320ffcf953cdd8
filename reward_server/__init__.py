"""An HTTP service that scores model responses with verifiers."""

from reward_server.errors import InvalidReference

__all__ = ["InvalidReference"]
