"""The `rollout.vllm` section."""

from rlhf.config.section import Section


class VllmConfig(Section):
    pass
