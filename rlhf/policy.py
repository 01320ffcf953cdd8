"""`rlhf.Policy`: the trainer, the sampler and the scorer as plain calls, for a training loop of the user's own."""

import atexit
import copy
import dataclasses
import functools
import math
import numbers
import secrets
import shutil
import weakref
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only

from rlhf.algorithms.losses import Loss
from rlhf.api import RecipeLike, complete_recipe
from rlhf.assembly import identify_bases
from rlhf.config import with_values
from rlhf.config.recipe import LoraConfig, Recipe
from rlhf.config.stored import as_written, read_stored
from rlhf.data import prompts_from
from rlhf.episodes.rollouts import Rollouts
from rlhf.jobs import prepare_ranks
from rlhf.models.heads import HeadOptions
from rlhf.models.pretrained import Pretrained
from rlhf.plan import make_plan
from rlhf.reporting.console import Console
from rlhf.rewards.scorer import Scorer
from rlhf.runs.checkpoints import find_checkpoint, load_weights, read_state, verify_checkpoint, write_checkpoint
from rlhf.runs.export import replacing_folder
from rlhf.runs.model_card import Training, write_cards
from rlhf.runs.state import RunState
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.interrupts import catching_signals, interruptibly, raise_if_interrupted
from rlhf.runtime.network import NCCL_INTERFACE, on_loopback
from rlhf.runtime.ranks import open_ranks
from rlhf.runtime.user_code import passing
from rlhf.trainer.client import Batch
from rlhf.trainer.packing_check import check_packing
from rlhf.trainer.process_memory import collecting_garbage_rarely
from rlhf.trainer.recipe_models import Models, load_policy
from rlhf.trainer.snapshot import snapshot_mismatch
from rlhf.types import CANDIDATES, SAMPLER_LOGPROBS, Message, Sample, Task, TokenSequence


@dataclass(eq=False)
class Sequence:
    """A prompt and a response as token ids, in lists, arrays or tensors. The model gives outputs for the response."""

    prompt_tokens: Any
    response_tokens: Any
    mask: Any = None  # for each response token, whether it gets outputs; all do if it is None
    candidates: Any = None  # for each of those, K token ids whose logprobs are wanted too
    data: Any = None  # the user's own, for the loss
    sampler_logprobs: Tensor | None = field(default=None, kw_only=True)  # one for each token that the mask leaves


@dataclass(frozen=True, eq=False)
class Outputs:
    """One sequence's logprobs and entropies, in float32, with a row for each response token where `mask` is true."""

    logprobs: Tensor
    entropy: Tensor
    candidate_logprobs: Tensor | None = None  # [tokens, K], if the sequence has candidates
    top_tokens: Tensor | None = None  # [tokens, top_k], likeliest first
    top_logprobs: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Episode:
    """One sampled response, with all its turns if the recipe has an environment."""

    text: str
    truncated: bool  # a limit cut it off
    sequences: list[Sequence]  # one, unless an agent or a chat template rewrote the history
    messages: list[Message]  # the turns and replies of a multi-turn episode
    _sample: Sample = field(repr=False)


Item = Sequence | tuple[Sequence, ...]


class Policy:
    """A model in training, on any number of ranks. Use it in a `with` block, or call `close`.

    `recipe` and `overrides` are what `load_recipe` takes, and only `model.name` is required. Under a launcher, rank 0
    alone runs on from here: the other ranks serve it, and exit when its program ends. With `gpus`, this process starts
    the other ranks itself. The engine and the rewards start when they are first used.
    """

    def __init__(self, recipe: RecipeLike, overrides: abc.Sequence[str] = (), gpus: int | None = None) -> None:
        self.recipe, self._passed = complete_recipe(recipe, overrides=overrides)
        if gpus is not None:
            _require_count(gpus, "gpus")
        if not isinstance(self.recipe, Recipe) and self.recipe.algorithm.spec.scores:
            raise InputError("A Policy is a language model, and algorithm.name=reward_model is not. Remove the key.")
        with ExitStack() as stack:
            if gpus and not (isinstance(self.recipe, Recipe) and self.recipe.rollout.urls):
                stack.enter_context(on_loopback(NCCL_INTERFACE))
            self._ranks = stack.enter_context(open_ranks(self.recipe.train.sequence_parallel, gpus))
            prepare_ranks(self._ranks)
            self._load_model()
            stack.enter_context(collecting_garbage_rarely())
            self._stack: ExitStack | None = stack.pop_all()
        atexit.register(self.close)
        if parent := self.recipe.train.fork_from:
            try:
                self.load(parent)
            except BaseException:
                self.close()
                raise

    def _load_model(self) -> None:
        # Servers' logs and weights need a folder that every rank sees, and a run may be using `output_dir` itself.
        output_dir = Path(self.recipe.output_dir).expanduser().absolute()
        scratch = output_dir / f".policy-{secrets.token_hex(4)}"
        self._ranks.cleanup.callback(_remove_scratch, scratch, keeps_parent=output_dir.exists())
        plan = make_plan(self._ranks, self.recipe, scratch / "base", policy_only=True)
        self._stored_recipe, self._settings = plan.recipe, with_values(plan.resolved, {"output_dir": str(scratch)})
        self._source, self.tokenizer = plan.sources.policy, plan.sources.policy.tokenizer
        if plan.note:
            Console().say(plan.note)
        self._model = load_policy(self._ranks, self._settings, self._source)
        self._models = Models(self._model)
        self._weights = self._models.policy_weights(self._settings.model.lora)
        self._state = RunState(micro_batch_tokens=plan.chosen_micro_batch, local_batch_size=plan.chosen_local_batch)
        identify_bases(self._only_the_policy(), self._state, self._models)
        self._rollouts: Rollouts | None = None
        self._scorer: Scorer | None = None
        self._scored: weakref.WeakSet[Sample] = weakref.WeakSet()
        self._is_sampling = False  # the engine has the current weights, and may hold the trainer's memory
        self._has_compared_logprobs = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        atexit.unregister(self.close)
        stack, self._stack = self._stack, None
        if stack:
            stack.__exit__(kind, error, traceback)

    def close(self) -> None:
        """Free the model, and end any servers and ranks that this policy has started."""
        self.__exit__(None, None, None)

    @property
    def steps(self) -> int:
        """The number of optimizer steps so far, with those of a checkpoint that was loaded."""
        return self._state.step

    def sample(
        self,
        prompts: Iterable[str | list[Message] | dict[str, Any]],
        n: int = 1,
        *,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> list[list[Episode]]:
        """Sample a group of `n` episodes from the current weights for each prompt: a text, a chat or a row of data.

        `temperature` and `max_new_tokens` default to the recipe's, and a temperature of 0 is greedy.
        """
        with self._call():
            recipe = self._rl_recipe("sample")
            temperature = recipe.rollout.temperature if temperature is None else temperature
            source_key = _only_source(recipe)
            max_tokens = recipe.response_limit(source_key)[1] if max_new_tokens is None else max_new_tokens
            _require_sampling_settings(n, temperature, max_tokens, top_p, top_k)
            rollouts = self._open_rollouts(recipe)
            budget = rollouts.prompt_budget("max_new_tokens", max_tokens)
            encoded = prompts_from(prompts, recipe.data, rollouts.chat_of(source_key), budget)
            groups = list(enumerate(encoded, self._state.data.groups))
            task = functools.partial(Task, temperature=temperature, max_tokens=max_tokens, top_p=top_p, top_k=top_k)
            tasks = [task(group=group, member=member, prompt=prompt) for group, prompt in groups for member in range(n)]
            if not tasks:
                return []
            if not self._is_sampling:
                self._sync(rollouts)
            samples = rollouts.start(tasks, lambda _: None)()
            # A group's number seeds its samples, so that no two calls draw the same ones.
            self._state.data = dataclasses.replace(self._state.data, groups=self._state.data.groups + len(groups))
        return [[_episode(sample) for sample in samples[start : start + n]] for start in range(0, len(samples), n)]

    def score(self, episodes: Iterable[Episode]) -> list[float | None]:
        """Return each episode's reward by the recipe's rewards and environment, or None if it has no score."""
        episodes = list(episodes) if isinstance(episodes, Iterable) else [None]
        if not all(isinstance(episode, Episode) for episode in episodes):
            raise InputError("score takes one flat list of episodes from `sample`, such as a group.")
        samples = [episode._sample for episode in episodes]
        with self._call():
            if unscored := [sample for sample in dict.fromkeys(samples) if sample not in self._scored]:
                if self._scorer is None:
                    self._scorer = self._ranks.cleanup.enter_context(Scorer(self._rl_recipe("score")))
                chat = self._rollouts.chat if self._rollouts else None
                interruptibly(functools.partial(self._scorer.finish, unscored, self.steps + 1, chat))
                self._scored.update(unscored)
        return [sample.reward for sample in samples]

    def forward(self, sequences: Iterable[Sequence], top_k: int = 0) -> list[Outputs]:
        """Return each sequence's per-token logprobs and entropies, on the CPU and with no gradient.

        With `top_k`, they also hold the ids and logprobs of that many likeliest tokens at each position.
        """
        with self._call():
            if top_k != 0:
                _require_count(top_k, "top_k", most=self._source.vocabulary)
            laid_out = _LaidOut(_as_list(sequences, "forward"), self._source, allows_tuples=False)
            if not laid_out.sequences:
                return []
            self._prepare_trainer(laid_out)
            returns: dict[str, tuple[int, ...]] = {"logprobs": (), "entropy": ()}
            returns["candidate_logprobs"] = (laid_out.most_candidates,)
            if top_k:
                returns |= {"top_tokens": (top_k,), "top_logprobs": (top_k,)}
            batch = Batch(laid_out.sequences, columns=laid_out.columns, head=HeadOptions(top_k=top_k))
            columns = self._model.forward(batch, returns).outputs
        return _outputs(columns, laid_out.candidate_counts)

    def forward_backward(self, items: Iterable[Item], loss: Callable[[Any, Any], Tensor]) -> float:
        """Backpropagate the sum of `loss(item, outputs)` over the items, and return that sum.

        An item is a sequence, or a tuple of them that stays in one micro-batch; its `outputs` are then a list. `loss`
        runs on whichever rank has the item. If it raises, the whole accumulated gradient is dropped. Gradients
        accumulate over calls, and no weight changes until `optim_step`.
        """
        with self._call():
            if not callable(loss):
                raise InputError("forward_backward takes a list of items and then a function, loss(item, outputs).")
            laid_out = _LaidOut(_as_list(items, "forward_backward"), self._source, allows_tuples=True)
            if not laid_out.sequences:
                return 0.0
            self._prepare_trainer(laid_out)
            batch = Batch(
                laid_out.sequences,
                functools.partial(_summed_loss, loss),
                laid_out.loss_inputs,
                units=laid_out.item_numbers,
                columns=laid_out.columns,
                head=HeadOptions(entropy_gradient=True),
            )
            try:
                result = self._model.forward_backward(batch)
                raise_if_interrupted()
            except BaseException:
                with suppress(RunError):  # the ranks are lost, or stopped in mid-pass: no step can follow anyway
                    self._ranks.run(self._model.shard.discard_gradient)
                raise
        return result.terms["loss"]

    def optim_step(self, lr: float | None = None) -> float:
        """Clip the accumulated gradient, step the optimizer, clear the gradient, and return its norm before clipping.

        `lr` defaults to `optimizer.lr`. If there is no gradient, or its norm is not finite, no weight changes.
        """
        with self._call():
            lr = self._settings.optimizer.lr if lr is None else lr
            if not isinstance(lr, numbers.Real) or not 0 <= lr < math.inf:
                raise InputError(f"lr={lr!r} should be a number of at least 0.")
            if not self._model.shard.has_gradient:
                return 0.0
            self._stop_sampling()
            grad_norm = self._model.optim_step(float(lr))
            self._state.learner.count_update("policy", grad_norm)
            self._state.step += 1
        return grad_norm

    def export(self, folder: str | PathLike[str]) -> Path:
        """Write the current weights as a Hugging Face model, with any LoRA adapter also in its `adapter/`."""
        with self._call(), self._writing(folder, "config.json") as draft:
            self._ranks.run(self._weights.export, draft)
            training = Training(as_written(self._stored_recipe), self.steps, is_own_loop=True)
            write_cards(draft, self._source.base_name, training, replaces=Path(folder).expanduser())
        return Path(folder).expanduser()

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write a checkpoint with the weights and the optimizer's state, which any number of ranks can load."""
        with self._call(), self._writing(folder, "state.json") as draft:
            write_checkpoint(draft, self._stored_recipe, self._state, self._models)
        return Path(folder).expanduser()

    def load(self, folder: str | PathLike[str]) -> None:
        """Restore the weights, optimizer state and step count from a checkpoint, or from a run folder's newest one.

        It may come from `save` or from a training run. Any accumulated gradient is dropped.
        """
        with self._call():
            checkpoint = find_checkpoint(Path(folder).expanduser().absolute())
            saved = read_state(checkpoint)
            verify_checkpoint(self._ranks, checkpoint)
            self._require_loadable(checkpoint, saved)
            self._stop_sampling()
            self._model.set_rounding_key(saved.settle_rounding_key(self._settings.seed))
            load_weights(checkpoint, saved, self._models)
            state = self._state
            state.step, state.rounding_key, state.optimizer_start = (
                saved.step,
                saved.rounding_key,
                saved.optimizer_start,
            )
            state.learner.updates = {"policy": saved.learner.updates.get("policy", 0)}
            state.data = dataclasses.replace(state.data, groups=saved.data.groups)
            self._has_compared_logprobs = True  # the weights are no longer those of `model.name`

    @contextmanager
    def _call(self) -> Iterator[None]:
        """Wrap a public method: raise InputError if the policy is closed, and defer Ctrl-C until the ranks are idle."""
        if self._stack is None:
            raise InputError("This Policy is closed. Make another, and `load` what this one saved.")
        with catching_signals(), passing(self._passed):
            yield
            raise_if_interrupted()

    def _rl_recipe(self, call: str) -> Recipe:
        recipe = self._settings
        if not isinstance(recipe, Recipe):
            raise InputError(f"{call} needs a recipe for RL, and algorithm.name={recipe.algorithm.name} is not.")
        if call == "sample" and recipe.rollout.engine == "replay":
            raise InputError("rollout.engine=replay cannot sample. Choose local or vllm.")
        return recipe

    def _only_the_policy(self) -> Any:
        """Return the resolved recipe with its reference model, critic and teachers unset, as a Policy loads none."""
        others: dict[str, Any] = {"reference_model": None, "critic_model": None, "teachers": {}}
        algorithm = type(self._settings.algorithm).model_fields
        return with_values(self._settings, {f"algorithm.{key}": others[key] for key in others if key in algorithm})

    def _open_rollouts(self, recipe: Recipe) -> Rollouts:
        if self._rollouts is None:
            rollouts = Rollouts(self._ranks, recipe, self._source)
            rollouts.check_engine()
            rollouts.open(_only_source(recipe))
            rollouts.start_engine(self._model, self._weights)
            self._rollouts = rollouts
        return self._rollouts

    def _sync(self, rollouts: Rollouts) -> None:
        try:
            rollouts.sync(self.steps)
        except BaseException:
            with suppress(RunError):
                rollouts.release()  # so that the model can still be saved
            raise
        self._is_sampling = True

    def _stop_sampling(self) -> None:
        """Take back the memory that the engine shares with the trainer."""
        if self._rollouts and self._is_sampling:
            self._rollouts.release()
            self._is_sampling = False

    def _prepare_trainer(self, laid_out: "_LaidOut") -> None:
        self._stop_sampling()
        if not self._has_compared_logprobs and not self.steps:
            check_packing(self._model, laid_out.sequences)
            self._has_compared_logprobs = True

    @contextmanager
    def _writing(self, folder: str | PathLike[str], marker: str) -> Iterator[Path]:
        """Yield a temporary folder to write into, which replaces `folder` when the block ends.

        Raises InputError if `folder` holds the starting model, or is neither empty nor an earlier save, which is
        recognized by its weights and a file named `marker`.
        """
        path = Path(folder).expanduser().resolve()
        for start in map(Path, (self.recipe.model.name, self._source.weights)):
            if start.exists() and start.resolve().is_relative_to(path):
                raise InputError(f"{folder} holds the model that this policy started from. Choose another folder.")
        self._stop_sampling()
        with replacing_folder(path, marker) as draft:
            yield draft

    def _require_loadable(self, checkpoint: Path, saved: RunState) -> None:
        """Raise InputError unless the checkpoint is of this model, with the same LoRA and optimizer."""
        if mismatch := snapshot_mismatch(self._model.shard, checkpoint / "policy"):
            raise InputError(f"{checkpoint} is of another model or another model.lora: {mismatch}.")
        stored, lora = read_stored(checkpoint / "config.yaml"), self._settings.model.lora
        if (name := stored["optimizer"]["name"]) != self._settings.optimizer.name:
            raise InputError(f"{checkpoint} was trained with optimizer.name={name}. Set that key.")
        if lora is None:
            return
        if (alpha := LoraConfig.model_validate(stored["model"]["lora"]).effective_alpha) != lora.effective_alpha:
            raise InputError(f"{checkpoint} was trained with model.lora.alpha={alpha:g}. Set that key.")
        for theirs, ours in ((saved.bases, self._state.bases), (saved.base_checksums, self._state.base_checksums)):
            if "model.name" in theirs and ours.get("model.name") not in (None, theirs["model.name"]):
                raise InputError(
                    f"{checkpoint} is an adapter for other weights than model.name={self.recipe.model.name}."
                )


class _LaidOut:
    """A user's items as the trainer takes them: one flat list of checked token sequences."""

    def __init__(self, items: list[Any], model: Pretrained, allows_tuples: bool) -> None:
        self._items, self._model = items, model
        self._prompts: dict[int, NDArray[np.int32]] = {}  # by the id of the user's object, which a group often shares
        self.sequences: list[TokenSequence] = []
        self.item_numbers: list[int] = []  # of each sequence
        for number, item in enumerate(items):
            is_tuple = allows_tuples and isinstance(item, tuple | list) and len(item) > 0
            for place, member in enumerate(item if is_tuple else [item]):
                try:
                    self.sequences.append(self._convert(member))
                except InputError as error:
                    where = f"items[{number}]" if allows_tuples else f"sequences[{number}]"
                    raise InputError(f"{where}{f'[{place}]' if is_tuple else ''}: {error}.") from None
                self.item_numbers.append(number)
        self.candidate_counts = [_candidate_count(sequence) for sequence in self.sequences]
        self.most_candidates = max(filter(None, self.candidate_counts), default=0)
        self.columns = (CANDIDATES,) if self.most_candidates else ()
        if self.most_candidates:
            self.sequences = [_pad_candidates(sequence, self.most_candidates) for sequence in self.sequences]

    def loss_inputs(self, indices: list[int]) -> "_MicroBatchItems":
        item_numbers = dict.fromkeys(self.item_numbers[index] for index in indices)
        return _MicroBatchItems(
            [self._items[number] for number in item_numbers],
            [self.sequences[index].length for index in indices],
            [self.candidate_counts[index] for index in indices],
        )

    def _convert(self, sequence: Any) -> TokenSequence:
        if not isinstance(sequence, Sequence):
            raise InputError(f"expected an rlhf.Sequence, not {type(sequence).__name__}")
        if id(sequence.prompt_tokens) not in self._prompts:
            self._prompts[id(sequence.prompt_tokens)] = self._token_ids(sequence.prompt_tokens, "prompt_tokens")
        prompt = self._prompts[id(sequence.prompt_tokens)]
        response = self._token_ids(sequence.response_tokens, "response_tokens")
        if not len(prompt):
            raise InputError("prompt_tokens is empty, so nothing predicts the response's first token")
        if len(prompt) + len(response) > self._model.context:
            raise InputError(
                f"it has {len(prompt) + len(response)} tokens, and the model's context {self._model.context}"
            )
        mask = None if sequence.mask is None else _as_array(sequence.mask, "mask")
        if mask is not None and (mask.shape != response.shape or not np.isin(mask, (0, 1)).all()):
            raise InputError(f"mask should have True or False for each of the {len(response)} response tokens")
        converted = TokenSequence(prompt, response, None if mask is None or mask.all() else mask.astype(bool))
        if sequence.candidates is None:
            return converted
        candidates = self._token_ids(sequence.candidates, "candidates", dimensions=2)
        if len(candidates) != converted.length:
            raise InputError(f"candidates has {len(candidates)} rows, and the mask leaves {converted.length} tokens")
        return dataclasses.replace(converted, columns={CANDIDATES: candidates})

    def _token_ids(self, values: Any, name: str, dimensions: int = 1) -> NDArray[np.int32]:
        array = _as_array(values, name)
        if array.shape == (0,):
            return np.zeros((0,) * dimensions, np.int32)
        if array.ndim != dimensions or (array.size and array.dtype.kind not in "iu"):
            form = "a flat list of token ids" if dimensions == 1 else "a list of equally long lists of token ids"
            raise InputError(f"{name} should be {form}, and is {array.dtype} of shape {array.shape}")
        if len(outside := array[(array < 0) | (array >= self._model.vocabulary)]):
            raise InputError(f"{name} has {outside[0]}, outside the model's {self._model.vocabulary} token ids")
        return array.astype(np.int32)


@dataclass(frozen=True)
class _MicroBatchItems:
    """The user's items of one micro-batch, as they are sent to the ranks that train them."""

    items: list[Item]
    lengths: list[int]  # of each sequence's outputs
    candidate_counts: list[int | None]


def _summed_loss(loss: Callable[[Any, Any], Any], batch: _MicroBatchItems, outputs: abc.Mapping[str, Tensor]) -> Loss:
    """Call the user's loss on each item of a micro-batch, and add up the results."""
    columns = {name: outputs[name].split(batch.lengths) for name in ("logprobs", "entropy", "candidate_logprobs")}
    remaining, device = iter(_outputs(columns, batch.candidate_counts)), outputs["logprobs"].device
    values = []
    for item in batch.items:
        if isinstance(item, Sequence):
            value = loss(_on_device(item, device), next(remaining))
        else:
            value = loss(tuple(_on_device(member, device) for member in item), [next(remaining) for _ in item])
        if not isinstance(value, Tensor | numbers.Real) or (isinstance(value, Tensor) and value.numel() != 1):
            found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"loss should return one number for an item, and returned {found}. Use .sum() or .mean().")
        values.append(torch.as_tensor(value, device=device).reshape(()).double())
    return Loss({"loss": torch.stack(values).sum()}, {})


def _on_device(sequence: Sequence, device: torch.device) -> Sequence:
    """Return the sequence with its tensors on `device`, so that a loss that runs on a CPU also runs on a GPU."""
    fields = vars(sequence)
    if device.type == "cpu" or not tree_any_only(Tensor, lambda tensor: tensor.device != device, fields):
        return sequence
    moved = copy.copy(sequence)
    vars(moved).update(tree_map_only(Tensor, lambda tensor: tensor.to(device), fields))
    return moved


def _outputs(columns: abc.Mapping[str, abc.Sequence[Tensor]], candidate_counts: list[int | None]) -> list[Outputs]:
    """Turn per-sequence tensors by name into each sequence's `Outputs`, without the padding of its candidates."""
    outputs = []
    for index, count in enumerate(candidate_counts):
        own: dict[str, Any] = {name: tensors[index] for name, tensors in columns.items()}
        own["candidate_logprobs"] = None if count is None else own["candidate_logprobs"][:, :count]
        if "top_tokens" in own:
            own["top_tokens"] = own["top_tokens"].long()
        outputs.append(Outputs(**own))
    return outputs


def _episode(sample: Sample) -> Episode:
    sequences = [
        Sequence(
            segment.prompt.tolist(),
            segment.response.tolist(),
            [True] * len(segment.response) if segment.action_mask is None else segment.action_mask.tolist(),
            sampler_logprobs=torch.tensor(segment.columns[SAMPLER_LOGPROBS]),
        )
        for segment in sample.sequences
    ]
    return Episode(sample.response, sample.truncated, sequences, sample.messages, sample)


def _candidate_count(sequence: TokenSequence) -> int | None:
    return sequence.columns[CANDIDATES].shape[1] if CANDIDATES in sequence.columns else None


def _pad_candidates(sequence: TokenSequence, width: int) -> TokenSequence:
    padded = np.zeros((sequence.length, width), np.int32)
    if count := _candidate_count(sequence):
        padded[:, :count] = sequence.columns[CANDIDATES]
    return dataclasses.replace(sequence, columns={CANDIDATES: padded})


def _as_list(items: Any, call: str) -> list[Any]:
    if not isinstance(items, Iterable):
        raise InputError(f"{call} takes a list, not one {type(items).__name__}. Put it in brackets.")
    return list(items)


def _as_array(values: Any, name: str) -> NDArray[Any]:
    try:
        return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    except (ValueError, TypeError):
        raise InputError(f"{name} should be a list of numbers, or of equally long lists") from None


def _require_count(value: Any, name: str, most: float = math.inf) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 1 <= int(value) <= most:
        limit = "of at least 1" if most == math.inf else f"from 1 to {most}"
        raise InputError(f"{name}={value!r} should be a whole number {limit}.")


def _only_source(recipe: Recipe) -> str | None:
    """Return the key of the training source if there is just one, whose settings then hold for `sample`."""
    keys = recipe.data.train_keys
    return keys[0] if len(keys) == 1 else None


def _require_sampling_settings(n: Any, temperature: Any, max_tokens: Any, top_p: Any, top_k: Any) -> None:
    _require_count(n, "n")
    _require_count(max_tokens, "max_new_tokens")
    if top_k is not None:
        _require_count(top_k, "top_k")
    if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
        raise InputError(f"temperature={temperature!r} should be a number of at least 0.")
    if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
        raise InputError(f"top_p={top_p!r} should be above 0 and at most 1.")


def _remove_scratch(scratch: Path, keeps_parent: bool) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    if not keeps_parent:
        with suppress(OSError):  # something else has been put there
            scratch.parent.rmdir()
