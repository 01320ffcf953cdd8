"""The two kinds of recipe, for RL and for the offline methods, and the smaller sections that they are made of."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PrivateAttr, field_validator, model_validator

from rlhf.config.algorithm import AlgorithmConfig, OfflineAlgorithmConfig
from rlhf.config.data import DataConfig, OfflineDataConfig
from rlhf.config.environment import EnvironmentConfig
from rlhf.config.rewards import RewardConfig
from rlhf.config.section import Section, as_list, one_message
from rlhf.runtime.errors import InputError
from rlhf.runtime.network import is_http

LinearLayer = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Tracker = Literal["tensorboard", "wandb"]

DEFAULT_STEPS = 100
LORA_RATE_FACTOR = 10  # LoRA's default learning rate over that of full fine-tuning
OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}  # setting one of these keys of `train` clears the other
CPU_MICRO_BATCH_TOKENS = 2048  # more is no faster there, and activations are most of the memory
CPU_LOCAL_BATCH_SIZE = 64

AutoOrCount = Annotated[
    Annotated[int, Field(ge=1)] | Literal["auto"], one_message("should be `auto` or a whole number of at least 1")
]
_CREDENTIAL_VARIABLES = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}


class LoraConfig(Section):
    """The `model.lora` section."""

    rank: int = Field(default=16, ge=1)
    """Rank of each adapter."""
    alpha: float | None = Field(default=None, gt=0)
    """Adapters are scaled by alpha / rank; twice the rank if null."""
    target_modules: list[Literal[LinearLayer, "experts"]] = Field(default=list(get_args(LinearLayer)), min_length=1)
    """The layers that get an adapter. In a family with other layer names, each selects the layer with that role."""
    reuse: bool | None = None
    """Continue the adapter in `model.name`, or merge it and train a new one. If null, it continues where it can."""
    train_tokens: list[str] | None = None
    """Tokens whose embedding and head rows train too. If null, the template's tokens that the base never trained."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2 * self.rank


class ModelConfig(Section):
    """The `model` section."""

    name: str = Field(min_length=1)
    """A hub name, or the folder of a model, a checkpoint or a PEFT adapter."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU. Master weights and gradient sums are always float32."""
    lora: LoraConfig | None = None
    """Train LoRA adapters, and freeze the other weights."""
    unlisted: bool = False
    """Try a family that is not listed. The run stops unless its packed logprobs match eager attention's."""


class VllmConfig(Section):
    """The `rollout.vllm` section."""

    servers: int | None = Field(default=None, ge=1)
    """Servers to start on each node. If null, as many as fit on the GPUs, and one on a CPU."""
    tensor_parallel: int = Field(default=1, ge=1)
    """GPUs for each server."""
    gpus: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The servers' GPUs on each node, as CUDA_VISIBLE_DEVICES numbers them. If null, the trainer's own."""
    program: str = Field(default="vllm", min_length=1)
    """The `vllm` program, which may belong to another Python environment."""
    args: list[str] = Field(default_factory=list)
    """More arguments for `vllm serve`, such as `--max-model-len=8192`."""
    start_timeout: float = Field(default=1200.0, gt=0)
    """Seconds that the servers may take to start."""
    timeout: float = Field(default=300.0, gt=0)
    """Seconds of silence after which any server counts as dead. It does not limit how long a sample may take."""


def split_credentials(args: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split `vllm serve` arguments into credentials, as environment variables by name, and all the others.

    Any user of the machine can read a process's arguments, and vLLM copies them to its log.
    """
    variables: dict[str, str] = {}
    others, variable = [], None
    for word in args:
        value = word
        if word.startswith("--") or re.fullmatch(r"-[a-zA-Z]{1,3}(=.*)?", word):
            flag, _, value = word.partition("=")
            variable = _CREDENTIAL_VARIABLES.get(flag.replace("_", "-"))
        if not variable:
            others.append(word)
        elif value:
            variables.setdefault(variable, value)
    return variables, others


class RolloutConfig(Section):
    """The `rollout` section."""

    engine: Literal["auto", "local", "vllm", "replay"] = "auto"
    """Where samples come from. `auto` is `vllm` on a GPU where it is installed, or with `urls`, and else `local`."""
    urls: list[str] = Field(default_factory=list)
    """Running vLLM servers; if empty, the `vllm` engine starts its own."""
    replay_path: str | None = None
    """The `rollouts.jsonl` that the `replay` engine reads."""
    prompts_per_step: int = Field(default=8, ge=1)
    """Prompts per step."""
    samples_per_prompt: int = Field(default=8, ge=1)
    """Samples per prompt, which make a group."""
    max_new_tokens: int = Field(default=256, ge=1)
    """The most tokens that the policy samples for one response, over all its turns."""
    temperature: float = Field(default=1.0, gt=0)
    """Divides the logits, in sampling and in training alike."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a turn. They are part of the response, and it is not truncated."""
    max_staleness: int = Field(default=0, ge=0)
    """Steps that generation on vLLM may lag behind training. The local engine never lags."""
    weight_sync: Literal["auto", "stream", "folder"] = "auto"
    """How vLLM gets the weights. `auto` streams where the servers offer it, and else uses a shared folder."""
    local_batch_size: AutoOrCount = "auto"
    """Samples that the local engine decodes at once on a rank. `auto` is 64 on a CPU, and up to 512 on a GPU."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    """The servers that a run starts, and how it talks to any. Other engines ignore it."""
    environment: EnvironmentConfig | None = None
    """Makes responses multi-turn."""

    @property
    def local_rows(self) -> int:
        """`local_batch_size` as a number. On a GPU, the plan replaces `auto` before a model loads."""
        return CPU_LOCAL_BATCH_SIZE if self.local_batch_size == "auto" else self.local_batch_size

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return as_list(value)


class OptimizerConfig(Section):
    """The `optimizer` section."""

    name: Literal["adamw", "sgd"] = "adamw"
    """The optimizer. `sgd` has no momentum."""
    lr: float = Field(default=1e-6, ge=0)
    """The peak learning rate. SFT and reward models have their own default, and LoRA's is ten times as high."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's ε."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Weight decay, on every trained parameter."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm; null never clips."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 at the end of the run."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the learning rate rises to its peak."""


class EngineConfig(Section):
    """The keys of `train` that every method has: the DeepSpeed engine's, and those for checkpoints."""

    micro_batch_tokens: AutoOrCount = "auto"
    """Tokens per micro-batch, in each sequence-parallel group. `auto` is 2,048 on a CPU, and fits a GPU's memory."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] | Literal["auto"] = "auto"
    """DeepSpeed's ZeRO stage. `auto` is 3, or 0 on one rank without offload, where there is nothing to partition."""
    sequence_parallel: int = Field(default=1, ge=1)
    """Ranks that share each micro-batch, by Ulysses attention."""
    activation_checkpointing: bool | None = None
    """Recompute every layer in the backward pass, or none; if null, as many as a GPU's free memory demands."""
    compile: bool | None = None
    """Compile the layers, except attention, and the head; if null, on a GPU only."""
    deterministic: bool = True
    """If false, long samples may use cuDNN's faster attention, with which a run does not repeat bit for bit."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What is kept in host memory: the optimizer's state, or the weights too."""
    checkpoint_every: int = Field(default=50, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """How many of the newest checkpoints are kept."""
    keep_best: bool = False
    """Also keep the checkpoint that does best on `data.eval`. Its weights are in `best/`."""
    fork_from: str | None = Field(default=None, min_length=1)
    """A checkpoint of another run. This run starts with its weights, optimizer, step and place in the data."""

    _assigned: frozenset[str] = frozenset()  # which of `steps` and `epochs` a program has set since loading

    def __setattr__(self, name: str, value: Any) -> None:
        """Make `steps` or `epochs` that a program sets replace both of the recipe's own, as an override does."""
        super().__setattr__(name, value)
        if name in OTHER_LENGTH and value:
            self._assigned |= {name}
            if OTHER_LENGTH[name] not in self._assigned:
                self.set_default(OTHER_LENGTH[name], None)

    def zero_stage_on(self, ranks: int) -> int:
        """Return the ZeRO stage of a job with this many ranks."""
        if self.zero_stage != "auto":
            return self.zero_stage
        return 0 if ranks == 1 and self.offload == "none" else 3

    @property
    def micro_batch_budget(self) -> int:
        """`micro_batch_tokens` as a number. On a GPU, the plan replaces `auto` before a model loads."""
        return CPU_MICRO_BATCH_TOKENS if self.micro_batch_tokens == "auto" else self.micro_batch_tokens


class TrainConfig(EngineConfig):
    """The `train` section of RL."""

    steps: int | None = Field(default=DEFAULT_STEPS, ge=1)
    """Batches of rollouts to train on. The default holds only without `train.epochs`."""
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """Passes over the data. With `train.steps` beside it, the run ends at whichever comes first."""
    updates_per_step: int = Field(default=1, ge=1)
    """Optimizer steps that each batch is cut into."""
    passes_per_step: int = Field(default=1, ge=1)
    """How often those updates are made on each batch: PPO's epochs."""

    @model_validator(mode="after")
    def _default_steps_only_without_epochs(self) -> Self:
        if self.steps is None or "steps" not in self.model_fields_set:
            self.set_default("steps", None if self.epochs else DEFAULT_STEPS)
        return self


class OfflineTrainConfig(EngineConfig):
    """The `train` section of SFT, reward models and DPO."""

    steps: int | None = Field(default=None, ge=1)
    """Optimizer steps. With `train.epochs` beside it, the run ends at whichever comes first."""
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """Passes over the data; one if this and `train.steps` are both null."""
    batch_size: int = Field(default=32, ge=1)
    """Rows per update, over all ranks."""

    @property
    def epoch_limit(self) -> float | None:
        """The epochs after which the run ends, or None if only `steps` ends it."""
        return self.epochs or (None if self.steps else 1.0)


class BaseEvalConfig(Section):
    """The keys of `eval` that every method has."""

    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. `data.eval` is always scored before the first step and after the last."""


class EvalConfig(BaseEvalConfig):
    """The `eval` section of RL."""

    samples_per_prompt: int = Field(default=4, ge=0)
    """Sampled responses per prompt, beside the greedy one."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """The most tokens of a held-out response; `rollout.max_new_tokens` if null."""
    temperature: float | None = Field(default=None, gt=0)
    """The temperature of the sampled responses; `rollout.temperature` if null."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample from this many of the likeliest tokens, before `top_p` applies; all if null."""
    metric: str | None = None
    """The headline: `accuracy`, `reward` or `reward/NAME`. If null, accuracy while rewards are only right or wrong."""
    endpoint: str | None = None
    """For `rlhf eval`: an OpenAI-style API, such as `http://host:8000/v1`, that is asked for `model.name`."""
    endpoint_concurrency: int = Field(default=16, ge=1)
    """Concurrent requests to `eval.endpoint`."""
    load_weights: bool = False
    """For `rlhf eval` on `rollout.urls`: replace the servers' weights with those of `model.name` first."""

    @field_validator("metric")
    @classmethod
    def _is_a_known_kind_of_metric(cls, metric: str | None) -> str | None:
        if metric not in (None, "accuracy", "reward") and not (metric or "").startswith("reward/"):
            raise ValueError("should be accuracy, reward or reward/NAME")
        return metric

    @field_validator("endpoint")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not is_http(url):
            raise ValueError("not a URL. It should look like http://host:8000/v1")
        return url

    def require_known_metric(self, rewards: Collection[str], has_rewards: bool) -> None:
        """Raise InputError unless `metric` is null or names a figure that these rewards, given by name, produce.

        Loading a recipe does not check this, because a Python program may pass its rewards later.
        """
        choices = ["accuracy", "reward", *(f"reward/{name}" for name in rewards)]
        if self.metric and not has_rewards:
            raise InputError(f"eval.metric={self.metric}, but the recipe has no reward. Add one, or remove the key.")
        if self.metric and self.metric not in choices:
            raise InputError(f"eval.metric={self.metric} names no reward. Choose from {', '.join(choices)}.")


class LogConfig(Section):
    """The `log` section."""

    rollouts: Literal["all", "text", "none"] = "all"
    """What `rollouts.jsonl` holds: every sample with its tokens, each step's first 8 groups without, or nothing."""
    responses_to: list[Tracker] = Field(default=["tensorboard"])
    """The trackers that also get a few prompts and responses. TensorBoard's files stay in the run folder."""


@dataclass(frozen=True)
class Origin:
    """How a recipe was written, where its values do not show that."""

    references: dict[str, str] = field(default_factory=dict)  # values that hold `${env:NAME}`, by `flat_key`
    loaded: dict[str, Any] = field(default_factory=dict)  # what each of those was once expanded and validated
    derived: dict[str, Any] = field(default_factory=dict)  # derived defaults that a stored recipe spelled out


class BaseRecipe(Section):
    """What the recipes of all methods have in common."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the order of the data, every sample and the adapters' first values."""
    output_dir: str = Field(default="runs/default", min_length=1)
    """The run folder."""
    trackers: list[Tracker] = Field(default_factory=list)
    """Where metrics go besides `metrics.jsonl`."""
    model: ModelConfig
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)

    _origin: Origin = PrivateAttr(default_factory=Origin)


class Recipe(BaseRecipe):
    """The recipe of an RL run."""

    data: DataConfig = Field(default_factory=DataConfig)
    rewards: list[RewardConfig] = Field(default_factory=lambda: [RewardConfig(verifier="math")])
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)

    @property
    def training_keys(self) -> list[str | None]:
        """The recipe key of each training source, or only None if the prompts come from elsewhere, as in a replay."""
        return [*self.data.train_keys] or [None]

    @property
    def response_limits(self) -> list[int]:
        """The most tokens that a response may have, for each training source."""
        return [self.response_limit(key)[1] for key in self.training_keys]

    def response_limit(self, source_key: str | None) -> tuple[str, int]:
        """Return the recipe key that limits the tokens of a source's responses, and its value.

        `source_key` is one of `data.sources`, or None for a prompt that comes from no source.
        """
        if source_key and (own := self.data.sources[source_key].max_new_tokens):
            return f"{source_key}.max_new_tokens", own
        if self.eval.max_new_tokens and source_key in self.data.eval_keys:
            return "eval.max_new_tokens", self.eval.max_new_tokens
        return "rollout.max_new_tokens", self.rollout.max_new_tokens

    def largest_response_limit(self, source_keys: Iterable[str]) -> tuple[str, int]:
        """Return the largest `response_limit` of these sources."""
        return max(map(self.response_limit, source_keys), key=lambda limit: limit[1], default=self.response_limit(None))

    def environment_of(self, source_key: str | None) -> EnvironmentConfig | None:
        """Return the environment in which a source's prompts are played: its own, or else `rollout.environment`."""
        own = self.data.sources[source_key].environment if source_key else None
        return None if own == "none" else own or self.rollout.environment

    def environment_gives_rewards(self, source_key: str | None) -> bool:
        """Return whether a source's prompts are played in an environment that can give rewards of its own."""
        environment = self.environment_of(source_key)
        return bool(environment and environment.gives_rewards)

    @property
    def environments(self) -> dict[str, EnvironmentConfig]:
        """Every environment that the recipe names, by its recipe key."""
        own = {f"{key}.environment": source.environment for key, source in self.data.sources.items()}
        named = {"rollout.environment": self.rollout.environment} | own
        return {key: value for key, value in named.items() if isinstance(value, EnvironmentConfig)}

    @property
    def has_rewards(self) -> bool:
        """True unless the run is distillation with no reward or environment to score its samples."""
        if self.rewards or not self.algorithm.spec.needs_teacher:
            return True
        return any(environment.gives_rewards for environment in self.environments.values())


class OfflineRecipe(BaseRecipe):
    """The recipe of SFT, a reward model or DPO, which train on a fixed dataset."""

    data: OfflineDataConfig = Field(default_factory=OfflineDataConfig)
    algorithm: OfflineAlgorithmConfig
    train: OfflineTrainConfig = Field(default_factory=OfflineTrainConfig)
    eval: BaseEvalConfig = Field(default_factory=BaseEvalConfig)


AnyRecipe = Recipe | OfflineRecipe
