"""How the ranks' monitors agree. They use a key-value store, which outlives any broken collective."""

import itertools
import os
import pickle
import time
from datetime import timedelta
from typing import Any, TypeVar

from rlhf.runtime.errors import RunError
from rlhf.runtime.network import LOOPBACK, is_one_machine

T = TypeVar("T")
PATIENCE_SECONDS = 300


class Peers:
    def __init__(self) -> None:
        self.rank, self.count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.on_one_machine = self.count == int(os.environ.get("LOCAL_SIZE", self.count))
        self._rounds = itertools.count()
        self._store: Any = None
        if self.count > 1:
            from torch.distributed import TCPStore

            from rlhf.runtime.listening import loopback_store

            host, port = LOOPBACK if is_one_machine() else os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            patience = timedelta(seconds=PATIENCE_SECONDS)
            try:
                if is_one_machine() and self.rank == 0:
                    self._store = loopback_store(port, patience)
                else:
                    self._store = TCPStore(host, port, self.count, self.rank == 0, patience)
            except RuntimeError as error:
                raise RunError(f"the {self.count} ranks did not meet at {host}:{port}: {error}") from None

    def gather(self, value: T, busy_seconds: float = 0) -> list[T]:
        """Every rank's value. Another rank may still be at work for `busy_seconds`."""
        if self.count == 1:
            return [value]
        turn = next(self._rounds)
        self._call("set", f"{turn}/{self.rank}", pickle.dumps(value))
        deadline = time.monotonic() + busy_seconds + PATIENCE_SECONDS
        for rank in range(self.count):
            while not self.sees_flag(f"{turn}/{rank}"):  # a wait inside the store would be deaf to signals
                if time.monotonic() > deadline:
                    raise RunError(f"rank {rank} has stopped answering. Is its machine up?")
                time.sleep(0.02)
        return [pickle.loads(self._call("get", f"{turn}/{rank}")) for rank in range(self.count)]

    def raise_flag(self, name: str) -> None:
        if self.count > 1:
            self._call("set", name, "")

    def sees_flag(self, name: str) -> bool:
        return self.count > 1 and self._call("check", [name])

    def leave(self) -> None:
        """The launcher kills all ranks once one exits with 1, and the store goes with rank 0."""
        self.gather(None)
        if self.rank:
            self.raise_flag(f"gone/{self.rank}")
        elif self.count > 1:
            self._call("wait", [f"gone/{rank}" for rank in range(1, self.count)])

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise RunError(f"rank {self.rank} lost touch with the others: {error}") from None
