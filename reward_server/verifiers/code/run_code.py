"""SandboxFusion's request and reply, which verl's sandbox client speaks."""

import base64
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from reward_server.protocol import Item, Result

MAX_RUN_SECONDS = 60


def _relative(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or parts[0].startswith("/") or ".." in parts or not path.isprintable() or len(path.encode()) > 200:
        raise ValueError("a path must be short, and stay inside the working folder")
    return path


def _base64(content: str) -> str:
    base64.b64decode(content)
    return content


RelativePath = Annotated[str, AfterValidator(_relative)]


class RunRequest(BaseModel):
    code: str
    language: Literal["python"]
    stdin: str | None = None
    run_timeout: float = Field(default=10, gt=0, le=MAX_RUN_SECONDS)
    memory_limit_MB: int = Field(default=-1, description="Can lower the verifier's limit, not raise it")
    files: dict[RelativePath, Annotated[str, AfterValidator(_base64)] | None] = Field(default={}, max_length=64)
    fetch_files: list[RelativePath] = Field(default=[], max_length=64)


class RunResult(BaseModel):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str


class RunReply(BaseModel):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str = ""
    compile_result: None = None
    run_result: RunResult | None = None
    executor_pod_name: None = None
    files: dict[str, str] = {}


class RunItem(Item):
    """Carries a request through the code verifier's queue and workers."""

    request: RunRequest


class RunOutcome(Result):
    reply: RunReply
