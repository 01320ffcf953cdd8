"""Writes a run's checkpoints beside training, from a copy of the models in host memory."""

import logging
import shutil
import threading
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from rlhf.config.recipe import AnyRecipe
from rlhf.runs.checkpoints import drafting_checkpoint, publish_checkpoint, write_manifest, write_small_files
from rlhf.runs.folder import RunFolder
from rlhf.runs.state import RunState
from rlhf.runtime.errors import first_line
from rlhf.runtime.ranks import Ranks
from rlhf.trainer.background_snapshots import BackgroundSnapshots
from rlhf.trainer.recipe_models import Models

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02


class BackgroundCheckpoints:
    """Starts checkpoints, and publishes each from a thread of rank 0 as soon as every rank has written its files.

    It is a context manager. Leaving the block waits for that thread, also after an error, but not after Ctrl-C.
    """

    def __init__(self, ranks: Ranks, folder: RunFolder, recipe: AnyRecipe, models: Models) -> None:
        self._ranks, self._folder, self._recipe, self._models = ranks, folder, recipe, models
        shards = {name: model.shard for name, model in models.trained.items()}
        self._snapshots = ranks.create(BackgroundSnapshots, ranks.topology, shards)
        self._thread, self._cancelled = ThreadPoolExecutor(1, "checkpoint"), threading.Event()
        self._tasks: deque[Future[None]] = deque()
        self.in_use = threading.Lock()  # no old checkpoint is deleted while a callback holds this

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if kind is not KeyboardInterrupt:  # that is a second Ctrl-C, as the first raises `Stopped`
                self.wait()
        except Exception as failure:
            if not error:
                raise
            log.warning("%s", first_line(failure))  # `error` is the one that ends the run
        finally:
            self._cancelled.set()
            self._thread.shutdown()

    def reserve_memory(self) -> bool:
        """Have every rank prepare the host memory for the next `start`, and return whether all machines have enough.

        The ranks do so in the background, so call it early. A second call keeps what the first one reserved.
        """
        if fits := all(self._ranks.run(self._snapshots.fits_in_memory)):
            self._ranks.run(self._snapshots.reserve)
        return fits

    def start(self, state: RunState) -> None:
        """Start the checkpoint of `state.step`. The state and the models may change once it returns.

        Call `wait` first, so that the disk holds only one unfinished checkpoint, and then `reserve_memory`.
        """
        write_id = uuid.uuid4().hex
        with drafting_checkpoint(self._folder, state.step) as draft:
            manifest = write_small_files(draft, self._recipe, state, self._models)
            self._ranks.run(self._snapshots.start, draft, write_id)
        self.enqueue(self._publish_when_written, state.step, manifest, write_id)

    def enqueue(self, task: Callable[..., None], *args: Any) -> None:
        """Call `task` on the thread, after the checkpoints and tasks that were started before it."""
        self._tasks.append(self._thread.submit(task, *args))

    def raise_if_failed(self) -> None:
        """Raise the error of a checkpoint or task that has failed, without waiting for those that still run."""
        while self._tasks and self._tasks[0].done():
            self._tasks.popleft().result()

    def wait(self) -> None:
        """Wait for every checkpoint and task, and raise the error of one that failed."""
        while self._tasks:
            self._tasks.popleft().result()

    def _publish_when_written(self, step: int, manifest: dict[str, Any], write_id: str) -> None:
        with drafting_checkpoint(self._folder, step) as draft:
            while (checksums := self._snapshots.collect(write_id)) is None:
                # A lost rank raises nothing here, since the next command to the ranks names the cause.
                if self._cancelled.wait(POLL_SECONDS) or not self._ranks.are_alive:
                    self._snapshots.close()
                    shutil.rmtree(draft, ignore_errors=True)
                    return
            write_manifest(draft, manifest, checksums)
            publish_checkpoint(self._folder, step)
