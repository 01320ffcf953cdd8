"""The two kinds of recipe, for RL and for the offline methods, and the smaller sections that they are made of."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeInt,
    PrivateAttr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from rlhf.config.algorithm import AlgorithmConfig, OfflineAlgorithmConfig
from rlhf.config.data import DataConfig, OfflineDataConfig
from rlhf.config.rewards import RewardConfig
from rlhf.config.section import Section, WholeRecipe
from rlhf.runtime.errors import InputError

LinearLayer = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Tracker = Literal["tensorboard", "wandb"]

DEFAULT_STEPS = 100
LORA_RATE_FACTOR = 10  # LoRA's default learning rate over that of full fine-tuning
OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}  # of `train`: setting one later replaces the other
CPU_MICRO_BATCH_TOKENS = 4096
_CREDENTIALS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1)
    """Rank of each adapter."""
    alpha: float | None = Field(default=None, gt=0)
    """Adapters are scaled by alpha / rank; twice the rank if null."""
    target_modules: list[Literal[LinearLayer, "experts"]] = Field(default=list(get_args(LinearLayer)), min_length=1)
    """The layers that get an adapter. A name also stands for what does its job in another family."""
    reuse: bool | None = None
    """Continue the adapter in `model.name`, or merge it and train a new one. If null, it continues where it can."""
    train_tokens: list[str] | None = None
    """Tokens whose embedding and head rows train too. If null, the template's that the base never trained."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2 * self.rank


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A hub name, or the folder of a model, a checkpoint or a PEFT adapter."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU. Master weights and gradient sums are always float32."""
    lora: LoraConfig | None = None
    """Train adapters and freeze the rest."""
    unlisted: bool = False
    """Try a family that is not listed. The run stops unless its packed logprobs match eager attention's."""


class EnvironmentConfig(Section):
    tools: list[str] = Field(default_factory=list)
    """Typed Python functions, each as `file.py:name`, offered through the model's chat template."""
    factory: str | None = None
    """Your own environment, as `file.py:name`: a class with `reset` and `step`, or one written for TRL."""
    agent: str | None = None
    """An outside agent, as `file.py:name` of `agent(prompt, base_url)`. It talks to OpenAI's chat route there."""
    openenv: str | None = None
    """The URL of an OpenEnv server."""
    max_turns: int = Field(default=8, ge=1)
    """The most assistant turns of a sample."""
    max_reply_tokens: int = Field(default=1024, ge=1)
    """A longer reply from a tool or an environment is cut, and says so."""
    timeout: float = Field(default=60.0, gt=0)
    """Seconds that one tool call, `reset` or `step` may take, and that an agent may go between turns."""
    concurrency: int | None = Field(default=None, ge=1)
    """Calls or agents under way at once, on each rank of the local engine or in all with vLLM."""

    @property
    def kinds(self) -> list[str]:
        return [key for key in ("tools", "factory", "agent", "openenv") if getattr(self, key)]


class VllmConfig(Section):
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
    """Return the variables that stand for the keys among `args`, and the other arguments.

    Any user of the machine can read a process's arguments, and vLLM copies them to its log.
    """
    variables: dict[str, str] = {}
    others, variable = [], None
    for word in args:
        value = word
        if word.startswith("--") or re.fullmatch(r"-[a-zA-Z]{1,3}(=.*)?", word):
            flag, _, value = word.partition("=")
            variable = _CREDENTIALS.get(flag.replace("_", "-"))
        if not variable:
            others.append(word)
        elif value:
            variables.setdefault(variable, value)
    return variables, others


class RolloutConfig(Section):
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
    local_batch_size: int = Field(default=64, ge=1)
    """Samples that the local engine decodes at once on a rank."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    """The servers that a run starts, and how it talks to any. Other engines leave it unread."""
    environment: EnvironmentConfig | None = None
    """Makes responses multi-turn."""

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    @property
    def environment_gives_rewards(self) -> bool:
        return bool(self.environment and self.environment.kinds != ["tools"])


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """`sgd` is plain: no momentum."""
    lr: float = Field(default=1e-6, ge=0)
    """The peak learning rate. SFT and reward models have their own default, and LoRA's is ten times as high."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's ε."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Applies to every trained parameter."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm; null never clips."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 at the end of the run."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which it first rises."""


class EngineConfig(Section):
    """The keys of `train` that every method has."""

    micro_batch_tokens: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """Tokens per micro-batch, in each sequence-parallel group. `auto` is 4,096 on a CPU, and fits a GPU's memory."""
    zero_stage: int = Field(default=3, ge=0, le=3)
    """DeepSpeed's ZeRO stage."""
    sequence_parallel: int = Field(default=1, ge=1)
    """Ranks that share each micro-batch, by Ulysses attention."""
    activation_checkpointing: bool | None = None
    """Recompute every layer in the backward pass, or none; if null, as many as a GPU's free memory demands."""
    compile: bool | None = None
    """Compile the layers' norms, rotary embedding and gate, and the head; if null, on a GPU only."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What is kept in host memory: the optimizer's state, or the weights too."""
    checkpoint_every: int = Field(default=50, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """The newest checkpoints that are kept."""
    keep_best: bool = False
    """Also keep the checkpoint that does best on `data.eval`. Its weights are in `best/`."""

    _assigned: frozenset[str] = frozenset()  # the lengths that a program has set since loading

    def __setattr__(self, name: str, value: Any) -> None:
        """Steps or epochs that a program sets take the place of the recipe's own length, as an override does."""
        super().__setattr__(name, value)
        if name in OTHER_LENGTH and value:
            self._assigned |= {name}
            if OTHER_LENGTH[name] not in self._assigned:
                self.fill(OTHER_LENGTH[name], None)

    @field_validator("micro_batch_tokens", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be `auto` or a whole number of at least 1") from None

    @property
    def micro_batch_budget(self) -> int:
        """The tokens of a micro-batch as a number. On a GPU, a job has replaced `auto` before it loads a model."""
        return CPU_MICRO_BATCH_TOKENS if self.micro_batch_tokens == "auto" else self.micro_batch_tokens


class TrainConfig(EngineConfig):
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
            self.fill("steps", None if self.epochs else DEFAULT_STEPS)
        return self


class OfflineTrainConfig(EngineConfig):
    steps: int | None = Field(default=None, ge=1)
    """Updates. With `train.epochs` beside it, the run ends at whichever comes first."""
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """Passes over the data; one if this and `train.steps` are both null."""
    batch_size: int = Field(default=32, ge=1)
    """Rows of an update, over all ranks."""

    @property
    def epoch_limit(self) -> float | None:
        return self.epochs or (None if self.steps else 1.0)


class OfflineEvalConfig(Section):
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. `data.eval` is always scored before the first step and after the last."""


class EvalConfig(Section):
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. `data.eval` is always scored before the first step and after the last."""
    samples_per_prompt: int = Field(default=4, ge=0)
    """Sampled responses per prompt, beside the greedy one."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """`rollout.max_new_tokens` if null."""
    temperature: float | None = Field(default=None, gt=0)
    """Of the sampled responses; `rollout.temperature` if null."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample from this many of the likeliest tokens, before `top_p` applies; all if null."""
    metric: str | None = None
    """The headline: `accuracy`, `reward` or `reward/NAME`. If null, accuracy while rewards are only right or wrong."""
    endpoint: str | None = None
    """For `rlhf eval`: an OpenAI-style API, such as `http://host:8000/v1`, that is asked for `model.name`."""
    endpoint_concurrency: int = Field(default=16, ge=1)
    """Requests in flight to it."""
    load_weights: bool = False
    """For `rlhf eval` on `rollout.urls`: replace the servers' weights with those of `model.name` first."""

    @field_validator("metric")
    @classmethod
    def _is_a_figure(cls, metric: str | None) -> str | None:
        if metric not in (None, "accuracy", "reward") and not (metric or "").startswith("reward/"):
            raise ValueError("should be accuracy, reward or reward/NAME")
        return metric

    @field_validator("endpoint")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not _is_http(url):
            raise ValueError("not a URL. It should look like http://host:8000/v1")
        return url

    def require_known_metric(self, rewards: Collection[str], has_rewards: bool) -> None:
        """Not part of loading a recipe, since a Python program may pass its rewards later."""
        choices = ["accuracy", "reward", *(f"reward/{name}" for name in rewards)]
        if self.metric and not has_rewards:
            raise InputError(f"eval.metric={self.metric}, but the recipe has no reward. Add one, or remove the key.")
        if self.metric and self.metric not in choices:
            raise InputError(f"eval.metric={self.metric} names no reward. Choose from {', '.join(choices)}.")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:  # a port that is no number
        return False
    is_one_word = url.isprintable() and " " not in url
    return parts.scheme in ("http", "https") and has_host and is_one_word


class LogConfig(Section):
    rollouts: Literal["all", "text", "none"] = "all"
    """What `rollouts.jsonl` holds: every sample with its tokens, each step's first 8 groups without, or nothing."""
    responses_to: list[Tracker] = Field(default=["tensorboard"])
    """The trackers that also get a few prompts and responses. TensorBoard's files stay in the run folder."""


class Recipe(WholeRecipe):
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the order of the data, every sample and the adapters' first values."""
    output_dir: str = Field(default="runs/default", min_length=1)
    """The run folder."""
    model: ModelConfig
    data: DataConfig = Field(default_factory=DataConfig)
    rewards: list[RewardConfig] = Field(default_factory=lambda: [RewardConfig(verifier="math")])
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    trackers: list[Tracker] = Field(default_factory=list)
    """Where metrics go besides `metrics.jsonl`."""

    @property
    def has_rewards(self) -> bool:
        """False only for distillation with nothing to score, where every sample counts as scored."""
        return bool(self.rewards) or self.rollout.environment_gives_rewards or not self.algorithm.spec.needs_teacher


class OfflineRecipe(WholeRecipe):
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the order of the data, every sample and the adapters' first values."""
    output_dir: str = Field(default="runs/default", min_length=1)
    """The run folder."""
    model: ModelConfig
    data: OfflineDataConfig = Field(default_factory=OfflineDataConfig)
    algorithm: OfflineAlgorithmConfig
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    train: OfflineTrainConfig = Field(default_factory=OfflineTrainConfig)
    eval: OfflineEvalConfig = Field(default_factory=OfflineEvalConfig)
    trackers: list[Tracker] = Field(default_factory=list)
    """Where metrics go besides `metrics.jsonl`."""


AnyRecipe = Recipe | OfflineRecipe
