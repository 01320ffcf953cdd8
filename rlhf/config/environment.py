"""The settings of an environment, which makes responses multi-turn."""

from pydantic import Field

from rlhf.config.section import Section


class EnvironmentConfig(Section):
    """The `rollout.environment` section, or a source's own `environment`."""

    tools: list[str] = Field(default_factory=list)
    """Typed Python functions, each as `file.py:name`, offered through the model's chat template."""
    factory: str | None = None
    """Your own environment, as `file.py:name`: a class with `reset` and `step`, or one written for TRL."""
    agent: str | None = None
    """An outside agent, as `file.py:name` of `agent(prompt, base_url)`. It calls OpenAI's chat API at that URL."""
    openenv: str | None = None
    """The URL of an OpenEnv server."""
    max_turns: int = Field(default=8, ge=1)
    """The most assistant turns of a sample."""
    max_reply_tokens: int = Field(default=1024, ge=1)
    """A longer reply from a tool or an environment is truncated, with a note that says so."""
    timeout: float = Field(default=60.0, gt=0)
    """Seconds that one tool call, `reset` or `step` may take, and that an agent may go between turns."""
    concurrency: int | None = Field(default=None, ge=1)
    """Tool calls or agents that run at once, on each rank of the local engine or in all with vLLM."""

    @property
    def kinds(self) -> list[str]:
        """The keys that are set, out of `tools`, `factory`, `agent` and `openenv`. A valid recipe has one."""
        return [key for key in ("tools", "factory", "agent", "openenv") if getattr(self, key)]

    @property
    def gives_rewards(self) -> bool:
        """True if it can give rewards of its own, which plain tools cannot."""
        return self.kinds != ["tools"]
