"""The request and reply of the `/run_code` route, in SandboxFusion's format, which verl's sandbox client uses."""

import base64
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from reward_server.protocol import Item, Result

MAX_RUN_SECONDS = 60


def _relative(path: str) -> str:
    """Return `path`, or raise ValueError unless it is short, printable and inside the working folder."""
    parts = PurePosixPath(path).parts
    if not parts or parts[0].startswith("/") or ".." in parts or not path.isprintable() or len(path.encode()) > 200:
        raise ValueError("a path must be short, and stay inside the working folder")
    return path


def _base64(content: str) -> str:
    """Return `content`, or raise ValueError unless it decodes as base64."""
    base64.b64decode(content)
    return content


RelativePath = Annotated[str, AfterValidator(_relative)]


class RunRequest(BaseModel):
    """A program to run, with its input and limits. `files` maps paths to base64 contents."""

    code: str
    language: Literal["python"]
    stdin: str | None = None
    run_timeout: float = Field(default=10, gt=0, le=MAX_RUN_SECONDS)
    memory_limit_MB: int = Field(default=-1, description="Can lower the verifier's limit, not raise it")
    files: dict[RelativePath, Annotated[str, AfterValidator(_base64)] | None] = Field(default={}, max_length=64)
    fetch_files: list[RelativePath] = Field(default=[], max_length=64)


class RunResult(BaseModel):
    """How a program ended, and what it printed. `execution_time` is in seconds."""

    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str


class RunReply(BaseModel):
    """The reply to a `RunRequest`. `files` maps the fetched paths to base64 contents."""

    status: Literal["Success", "Failed", "SandboxError"]
    message: str = ""
    compile_result: None = None
    run_result: RunResult | None = None
    executor_pod_name: None = None
    files: dict[str, str] = {}


class RunItem(Item):
    """A `RunRequest` wrapped as an item, so that it passes through the code verifier's queue and workers."""

    request: RunRequest


class RunOutcome(Result):
    """A `RunReply` wrapped as a verifier's result, for its way back from the worker."""

    reply: RunReply
