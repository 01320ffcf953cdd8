"""Real OpenEnv servers of toy environments, on threads."""

import contextlib
import socket
import threading
import time
from dataclasses import dataclass, field
from enum import StrEnum

import uvicorn
from fastmcp import FastMCP
from openenv.core import env_server as openenv
from pydantic import Field, field_validator


class Say(openenv.Action):
    message: str


class Direction(StrEnum):
    LEFT = "left"
    RIGHT = "right"


class Move(openenv.Action):
    """Walks along the line."""

    direction: Direction
    steps: int = Field(ge=1, description="How far.")

    @field_validator("steps")
    @classmethod
    def _is_lucky(cls, steps):
        if steps == 13:
            raise ValueError("unlucky")
        return steps


class Heard(openenv.Observation):
    text: str


class Place(openenv.Observation):
    position: int
    goal: int = 3


class Toy(openenv.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()


class Echo(Toy):
    """Two turns, each paid by its length."""

    def reset(self, seed=None, level="easy"):
        self.turns = 0
        return Heard(text=f"task {seed} {level}", metadata={"secret": "hidden"})

    def step(self, action):
        self.turns += 1
        if action.message == "crash":
            raise RuntimeError("out of order")
        if action.message == "slow":
            time.sleep(1.5)
        text = None if action.message == "broken" else f"heard {action.message}"
        return Heard(text=text, reward=len(action.message), done=self.turns == 2)


class Line(Toy):
    def reset(self):
        self.position = 0
        return Place(position=0)

    def step(self, action):
        self.position += action.steps if action.direction == "right" else -action.steps
        return Place(position=self.position, reward=self.position == 3, done=self.position == 3)


class Toll(Line):
    """Each of two steps costs 1."""

    def step(self, action):
        self.position += 1
        return Place(position=self.position, reward=-1, done=self.position == 2)


class Shop(openenv.MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def __init__(self):
        mcp = FastMCP("shop")

        @mcp.tool
        def buy(count: int) -> str:
            """Buys apples."""
            self.apples += count
            return f"{self.apples} apples"

        super().__init__(mcp)

    def reset(self):
        self.apples = 0
        return openenv.Observation()

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward = self.apples
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


KINDS = {
    Echo: (Say, Heard),
    Line: (Move, Place),
    Toll: (Move, Place),
    Shop: (openenv.CallToolAction, openenv.CallToolObservation),
}


@dataclass
class Served:
    url: str
    open: set = field(default_factory=set)  # its environments that are not closed


@contextlib.contextmanager
def serving(kind, sessions=None, **uvicorn_options):
    class Counted(kind):
        def __init__(self):
            super().__init__()
            served.open.add(self)

        def close(self):
            served.open.discard(self)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        served = Served(f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = openenv.create_app(Counted, *KINDS[kind], max_concurrent_envs=sessions)
        served.open.clear()  # it made one to look at
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", **uvicorn_options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield served
        finally:
            server.should_exit = True
            thread.join(10)
