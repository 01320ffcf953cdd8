"""The scorer, which runs all of a recipe's rewards on samples, sums them, and decides which responses are correct."""

import logging
import math
import os
import re
import statistics
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain
from typing import Self
from weakref import WeakKeyDictionary

from reward_server.errors import InvalidReference
from reward_server.protocol import BAD_STEPS, TOKEN_VARIABLE, Result, read_steps, without_prefix
from reward_server.secrets import redact
from reward_server.verifiers.instructions.reference import UNKNOWN, read_constraints
from rlhf.chat.reasoning import THINKING
from rlhf.chat.template import ChatFormat
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import RewardConfig, by_name
from rlhf.rewards.embedded import EmbeddedServer
from rlhf.rewards.functions import FunctionLoop, FunctionProcess, Progress, RewardFunction, Scores
from rlhf.rewards.items import ItemEncoder
from rlhf.rewards.process import RewardPlacer, bad_process_rewards, clear_process_rewards
from rlhf.rewards.remote import RemoteVerifier
from rlhf.runtime.errors import InputError, RunError
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.runtime.text import WarnOnce, printable
from rlhf.runtime.user_code import load_object
from rlhf.types import MAX_REWARD, Failure, Message, Prompt, Sample, Vote, prefill_of

log = logging.getLogger(__name__)

Values = Mapping[str, float | None]  # a sample's unweighted rewards, by name

_STATUS_METRICS = {"error": "errors", "timeout": "timeouts", "invalid_reference": "invalid_references"}
_IGNORE_SYSTEM_PROMPT = ("math", "code", "instructions", "format", "reasoning_gym")

_ENVIRONMENT = ""  # the name of the environment's own reward in `Values`; no other reward can have it
_ENVIRONMENT_WEIGHT = 0.5  # an environment often leaves correctness to `rewards`, but not to one of little weight
_MAX_BONUS = 0.5
_GIVE_PARTIAL_CREDIT = ("code", "instructions", "reasoning_gym")
_CHECK_ANSWERS = ("math", *_GIVE_PARTIAL_CREDIT)
_NAMES_ACCURACY = re.compile("accura|correct", re.IGNORECASE)
_NAMES_BONUS = re.compile("(?<!in)format|bonus|length|penalt", re.IGNORECASE)

_MAX_LISTED = 10  # unknown constraints in a message
_CONSTRAINT_FIELDS = re.compile(r"instruction_id\w*[\\'\": ]+\[[^\]]*|func_name[^,}]*")
_WORD = re.compile(r"[^\\'\",\[]+")


def needs_reference(rewards: Iterable[RewardConfig]) -> bool:
    """Return whether every data row must have a reference answer: True if a `math` reward has no `data_sources`."""
    return any(entry.kind == "math" and not entry.data_sources for entry in rewards)


def applies(entry: RewardConfig, prompt: Prompt) -> bool:
    """Return whether a reward scores this prompt: it has no `data_sources`, or one of them matches the row's."""
    source = str(prompt.metadata.get("data_source") or "").strip().casefold()
    return not entry.data_sources or any(fnmatchcase(source, pattern.casefold()) for pattern in entry.data_sources)


class _Requests(dict[str, Future[Result]]):
    """The verifier requests of one sample, by reward name. Unanswered ones are cancelled when this is discarded."""

    def __del__(self) -> None:
        for request in self.values():
            request.cancel()


@dataclass
class _Unscored:
    """The state of a sample before it was first scored, so that it can be scored again."""

    failure: Failure | None
    details: dict[str, str]
    has_environment: bool
    # Scoring releases the environment for another episode, so these results cannot be computed a second time.
    function_results: dict[str, Result | None] = field(default_factory=dict)


class Scorer:
    """All the rewards of a recipe, as a context manager that starts and stops their servers and processes.

    `finish` scores any samples, also ones that were scored before. Calling `start` first is optional, and lets the
    verifiers work while other episodes are still being sampled. Both may be called from several threads.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.last_step = recipe.train.steps or 1  # for functions; a run of epochs sets it once its data is open
        self.entries = by_name(recipe.rewards)
        self._verifiers: dict[str, RemoteVerifier] = {}
        self._functions: dict[str, RewardFunction | FunctionProcess] = {}
        self._items, self._placer = ItemEncoder(), RewardPlacer()
        self._lock = threading.Lock()
        self._requests: WeakKeyDictionary[Sample, _Requests] = WeakKeyDictionary()
        self._unscored: WeakKeyDictionary[Sample, _Unscored] = WeakKeyDictionary()
        self._extracting: set[str] = set()  # the rewards that have reported an extracted answer
        self._warn_once = WarnOnce(log)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            embedded = {name: entry for name, entry in self.entries.items() if entry.verifier and not entry.url}
            if embedded:  # first, so that it starts while the functions load
                server = stack.enter_context(closing(EmbeddedServer(embedded)))
            # Two loops, so that an async function that blocks cannot stall the HTTP client.
            function_loop = stack.enter_context(closing(FunctionLoop()))
            self._http = stack.enter_context(closing(EventLoop("reward-client")))
            for index, (name, entry) in enumerate(self.entries.items()):
                if entry.process:
                    self._functions[name] = stack.enter_context(closing(FunctionProcess(name, index, self._recipe)))
                elif entry.function:
                    function = load_object(entry.function, f"rewards.{index}.function")
                    self._functions[name] = RewardFunction(name, function, entry.options, self._recipe, function_loop)
                elif entry.verifier and entry.url:
                    verifier = RemoteVerifier(entry.verifier, entry.url, os.environ.get(TOKEN_VARIABLE), entry)
                    self._add_verifier(name, verifier, stack)
                    self._http.call(verifier.check, f"rewards.{index}")
            if embedded:
                server.wait_until_ready()
            for name, entry in embedded.items():
                self._add_verifier(name, RemoteVerifier(name, [server.url], server.token, entry), stack)
            self._stack = stack.pop_all()
        return self

    def _add_verifier(self, name: str, verifier: RemoteVerifier, stack: ExitStack) -> None:
        self._verifiers[name] = verifier
        stack.callback(self._http.call, verifier.close)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self, sample: Sample) -> None:
        """Send a sample to its verifiers without waiting, for `finish` to collect the results.

        Reward functions and fallbacks do not run until `finish`. If the sample is discarded, its requests are
        cancelled.
        """
        entries = ((name, self.entries[name]) for name in self._verifiers)
        names = [name for name, entry in entries if applies(entry, sample.prompt) and not entry.fallback_for]
        with self._lock:
            if names and sample not in self._requests:
                self._requests[sample] = _Requests({name: self._request(name, sample) for name in names})

    def finish(self, samples: Sequence[Sample], step: int, chat: ChatFormat | None = None) -> dict[str, float]:
        """Score `samples` in place, release their environments, and return the `reward/...` metrics.

        This sets each sample's `reward`, `rewards`, `details`, `failure`, `correct` and `vote`. Reward functions run on
        the caller's thread, and see `step` as the trainer's. With `chat`, the policy's format, process rewards are
        also placed on the samples' tokens, as training needs. Without it they only count in the sums.
        """
        samples = list(dict.fromkeys(samples))
        for sample in samples:
            self.start(sample)
        with self._lock:
            requests = {sample: self._requests.pop(sample, _Requests()) for sample in samples}
            for sample in samples:
                self._clear_scores(sample)
        results, metrics = self._run_rewards(samples, step, requests)
        verdicts = {
            sample: {name: result for name in self.entries if (result := results[name].get(sample))}
            for sample in samples
        }
        for sample in samples:
            self._release_environment(sample, results)
            self._record_rewards(sample, verdicts[sample])
        self._record_correctness(verdicts)
        if chat:
            self._placer.place(verdicts, {name: entry.weight for name, entry in self.entries.items()}, chat)
        for name in self.entries:
            metrics |= _metrics(name, [result for result in results[name].values() if result])
        return metrics

    def judge(self, name: str, samples: list[Sample]) -> list[Result | None]:
        """Run the one reward `name` on `samples`, wait, and return its results without setting the samples' rewards.

        Its weight, `data_sources` and `fallback_for` are ignored. A result is None where a function returned None.
        Its `reward` includes any process rewards.
        """
        results = self._run_reward(name, samples, 1, {})[0]
        return [each and Result.model_validate(dict(each) | {"reward": each.total, "steps": []}) for each in results]

    def ask(
        self, name: str, prompt: Prompt, response: str, truncated: bool = False, opening: list[Message] | None = None
    ) -> Future[Result]:
        """Send one response to the verifier `name`, and return a future of its result.

        `opening` is an outside agent's first request, which a judge or a reward model sees in place of the prompt.
        """
        content = prompt.content
        if _gets_system_prompt(self.entries[name]):
            if opening:
                content = opening
            elif prompt.system_prompt:
                content = prompt.messages
        fields: dict[str, object] = {"prompt": content, "response": response}
        if truncated:
            fields["truncated"] = True
        return self._http.submit(self._verifiers[name].score(self._items.encode(prompt, fields)))

    def _request(self, name: str, sample: Sample) -> Future[Result]:
        """Send a verifier the sample's response, prefixed by any `<think>` and prefill that its prompt ends with.

        Returns a future of the result.
        """
        return self.ask(
            name, sample.prompt, _verifier_prefix(sample) + sample.response, sample.truncated, sample.opening
        )

    def _clear_scores(self, sample: Sample) -> None:
        """Undo any earlier scoring of `sample`, or remember its state if there was none."""
        if before := self._unscored.get(sample):
            sample.failure, sample.details = before.failure, dict(before.details)
            sample.reward = sample.correct = sample.vote = None
            clear_process_rewards(sample)
        else:
            self._unscored[sample] = _Unscored(sample.failure, dict(sample.details), sample.environment is not None)

    def _run_rewards(
        self, samples: list[Sample], step: int, requests: Mapping[Sample, Mapping[str, Future[Result]]]
    ) -> tuple[dict[str, dict[Sample, Result | None]], dict[str, float]]:
        """Run each reward on the samples that it applies to. Return the results by reward, and the logged metrics."""
        results: dict[str, dict[Sample, Result | None]] = {}
        metrics: dict[str, float] = {}
        # Functions go first, as the verifiers work meanwhile. Fallbacks need the other rewards' results.
        fallbacks = [name for name, entry in self.entries.items() if entry.fallback_for]
        others = sorted((name for name in self.entries if name not in fallbacks), key=self._verifiers.__contains__)
        for name in (*others, *fallbacks):
            entry, kept = self.entries[name], {}
            chosen = [sample for sample in samples if applies(entry, sample.prompt)]
            if entry.fallback_for:
                chosen = [sample for sample in chosen if _is_rejection(results[entry.fallback_for].get(sample))]
            if entry.function:
                lacking = [sample for sample in chosen if self._lacks_environment(sample)]
                kept = {sample: self._unscored[sample].function_results.get(name) for sample in lacking}
                chosen = [sample for sample in chosen if sample not in kept]
            if entry.fallback_for:
                metrics[f"reward/{name}/asked"] = len(chosen)
            values, logged = self._run_reward(name, chosen, step, requests)
            results[name] = dict(zip(chosen, values, strict=True)) | kept
            metrics |= {f"reward/{name}/{key}": value for key, value in logged.items()}
            # A fallback sees only rejected responses, and a vote among those would be lost every time.
            if not entry.fallback_for and any(result and result.extracted is not None for result in values):
                self._extracting.add(name)
        return results, metrics

    def _run_reward(
        self, name: str, samples: list[Sample], step: int, requests: Mapping[Sample, Mapping[str, Future[Result]]]
    ) -> Scores:
        """Call one reward function, or wait for one verifier, which is sent the samples that are not in `requests`."""
        if not samples:
            return [], {}
        if name in self._functions:
            return self._functions[name].score(samples, Progress(step, self.last_step))
        futures = [requests.get(sample, {}).get(name) or self._request(name, sample) for sample in samples]
        answers = zip(samples, map(wait_for, futures), strict=True)
        return [_with_checked_steps(name, sample, result) for sample, result in answers], {}

    def _lacks_environment(self, sample: Sample) -> bool:
        """Return whether reward functions must skip `sample`, because its environment failed or was released."""
        if not self._unscored[sample].has_environment:
            return False
        return sample.environment is None or sample.environment.instance is None

    def _release_environment(self, sample: Sample, results: dict[str, dict[Sample, Result | None]]) -> None:
        """Detach the sample's environment for reuse, and save the reward functions' results for any later rescoring."""
        if sample.environment is not None:
            before = self._unscored[sample]
            before.function_results = {name: results[name].get(sample) for name in self._functions}
            before.details = dict(sample.details)  # with what the functions logged
            sample.environment = None

    def _record_rewards(self, sample: Sample, results: dict[str, Result]) -> None:
        """Set a sample's rewards, their weighted sum, their details, and the kind of failure if it is unscored."""
        sample.rewards = {name: result.total for name, result in results.items()}
        for name, result in results.items():
            if result.status != "ok":
                sample.details[name] = redact(f"{result.status}: {result.detail}")
            elif result.detail:
                sample.details[name] = result.detail
            if result.reward is None and not result.caused_by_response:
                self._warn_unscored(sample, f"{name} reports {sample.details[name]!r}", key=(name, result.status))
        sample.reward = self._total_reward(sample)
        replaced = {self.entries[name].fallback_for for name, result in results.items() if result.status == "ok"}
        if any(_is_caused_by_response(result) for name, result in results.items() if name not in replaced):
            sample.failure = "response"
        elif sample.reward is None:
            sample.failure = sample.failure or "outage"

    def _total_reward(self, sample: Sample) -> float | None:
        """Return the weighted sum of a sample's rewards plus its environment's reward.

        Returns None if any of them is missing, or if none of the recipe's rewards applies and the environment gives
        none. Raises RunError if the sum is beyond ±MAX_REWARD.
        """
        terms = [None if value is None else self.entries[name].weight * value for name, value in sample.rewards.items()]
        gives_rewards = self._recipe.environment_gives_rewards(sample.prompt.source_key)
        has_environment_reward = gives_rewards or sample.environment_reward
        if self.entries and not terms and not has_environment_reward:
            source = sample.prompt.metadata.get("data_source")
            self._warn_unscored(sample, f"no reward applies to it (its data_source is {source!r})")
            return None
        total = sum(math.nan if term is None else term for term in (*terms, sample.environment_reward))
        if abs(total) > MAX_REWARD:
            given = ", ".join(f"{name} gave {value}" for name, value in sample.rewards.items()) or "by its environment"
            raise RunError(
                f"{sample.prompt.origin or 'A sample'} has the reward {total:g} ({given}). Keep rewards within "
                f"±{MAX_REWARD:g}, or the gradient overflows."
            )
        return total if math.isfinite(total) else None

    def _record_correctness(self, verdicts: dict[Sample, dict[str, Result]]) -> None:
        """Set each sample's `correct`, and its `vote` if one of its rewards extracts answers."""
        batch = [self._values_for_correctness(sample, results) for sample, results in verdicts.items()]
        correctness = _Correctness(self.entries, batch, self._extracting, self._recipe.eval.metric)
        for (sample, results), values in zip(verdicts.items(), batch, strict=True):
            if first := next((name for name in results if name in self._extracting), None):
                sample.vote = Vote(results[first].extracted or "", correctness.accepts(first, values))
            if sample.failure != "outage":
                sample.correct = sample.failure is None and correctness.is_right(values)

    def _values_for_correctness(self, sample: Sample, results: dict[str, Result]) -> Values:
        scores = {name: result.reward for name, result in results.items()}  # good steps do not make an answer right
        if not self._recipe.environment_gives_rewards(sample.prompt.source_key):
            return scores
        earned, activity = sample.environment_reward, sample.activity
        if earned is not None and activity and not activity.ended_on_penalty:
            earned -= activity.penalties  # penalties in earlier turns do not make a win incorrect
        return scores | {_ENVIRONMENT: earned}

    def _warn_unscored(self, sample: Sample, reason: str, key: tuple[str, str] | None = None) -> None:
        origin = sample.prompt.origin or "A sample"
        self._warn_once("%s is unscored: %s. Others like it are only counted.", origin, reason, key=key)


def _gets_system_prompt(entry: RewardConfig) -> bool:
    """Return whether a verifier is sent the whole chat that the policy saw, and not only the row's prompt."""
    if entry.url:  # a service may have a judge or a reward model under any name
        return entry.kind not in _IGNORE_SYSTEM_PROMPT
    return entry.kind in ("judge", "reward_model")


def _verifier_prefix(sample: Sample) -> str:
    """Return the text that verifiers get before a response: any `<think>` and prefill that its prompt ends with."""
    tag = THINKING if sample.thinking_is_open else ""
    # An empty response must not be rewarded for its prefill.
    return tag + (prefill_of(sample.prompt.content) if sample.response.strip() else "")


def _with_checked_steps(name: str, sample: Sample, result: Result) -> Result:
    """Return a verifier's result with its steps as offsets in `sample.response`. Raises RunError if they are bad."""
    if result.status == "error" and result.detail.startswith(BAD_STEPS):
        raise bad_process_rewards(name, sample, result.detail.removeprefix(BAD_STEPS))
    if not result.steps:
        return result
    prefix = len(_verifier_prefix(sample))
    try:
        steps = read_steps(result.steps, prefix + len(sample.response))
    except ValueError as error:
        raise bad_process_rewards(name, sample, error) from None
    return result.model_copy(update={"steps": without_prefix(steps, prefix)})


def _is_caused_by_response(result: Result) -> bool:
    return result.status == "timeout" or result.caused_by_response


def _is_rejection(result: Result | None) -> bool:
    return result is not None and result.reward is not None and result.reward <= 0


def _metrics(name: str, results: list[Result]) -> dict[str, float]:
    """Return one reward's mean, and its counts of errors, timeouts and invalid references."""
    if not results:
        return {}
    statuses: list[str] = [result.status for result in results]
    metrics = {label: float(statuses.count(status)) for status, label in _STATUS_METRICS.items()}
    if scores := [total for result in results if (total := result.total) is not None]:
        metrics["mean"] = statistics.fmean(scores)
    return {f"reward/{name}/{key}": value for key, value in metrics.items()}


class _Correctness:
    """The rule that decides, for one batch, whether a response counts as correct.

    The rewards are ranked by how likely each is to check the answer, and only the first that applies to a sample
    decides. So a bonus cannot make a wrong answer correct. `extracting` names the rewards that report an extracted
    answer, and `metric` is the recipe's `eval.metric`.
    """

    def __init__(
        self,
        entries: Mapping[str, RewardConfig],
        batch: Sequence[Values],
        extracting: Collection[str],
        metric: str | None,
    ) -> None:
        self._entries = entries

        def priority(name: str) -> tuple[float, ...]:
            entry = entries.get(name)
            weight, kind = (entry.weight, entry.kind) if entry else (_ENVIRONMENT_WEIGHT, None)
            # Only a small positive peak marks a bonus: where every answer is wrong, an answer check gives 0 or less.
            peak = max((values.get(name) or 0.0 for values in batch), default=0.0)
            return (
                metric == f"reward/{name}",
                weight >= 0,
                name in extracting or kind in _CHECK_ANSWERS,
                kind != "format" and not _NAMES_BONUS.search(name),
                bool(_NAMES_ACCURACY.search(name)),
                weight >= _MAX_BONUS and not 0 < peak <= _MAX_BONUS,
                weight,
            )

        names = [name for name, entry in entries.items() if not entry.fallback_for or metric == f"reward/{name}"]
        self._ranking = sorted([*names, _ENVIRONMENT], key=priority, reverse=True)

    def is_right(self, values: Values) -> bool:
        """Return whether a sample is correct, by the highest-ranking of its unweighted rewards, `values`."""
        return next((self.accepts(name, values) for name in self._ranking if name in values), False)

    def accepts(self, name: str, values: Values) -> bool:
        """Return whether the reward `name`, or a fallback for it, counts the response as correct.

        `values` are the sample's unweighted rewards. A verifier that can give partial credit must give 1, a reward
        model more than 0, and any other reward more than 0.5. A reward of negative weight never passes.
        """
        fallbacks = (other for other, entry in self._entries.items() if entry.fallback_for == name)
        return self._is_passing(name, values.get(name)) or any(self.accepts(other, values) for other in fallbacks)

    def _is_passing(self, name: str, value: float | None) -> bool:
        entry = self._entries.get(name)
        if value is None or (entry and entry.weight < 0):
            return False
        if entry and entry.kind in _GIVE_PARTIAL_CREDIT:
            return value >= 1
        return value > (0 if entry and entry.kind == "reward_model" else _MAX_BONUS)


def require_known_constraints(scorer: Scorer, *sources: Iterable[Prompt]) -> None:
    """Raise InputError if the prompts name a constraint that an `instructions` verifier does not know.

    No row is read unless such a verifier is in use, and it is asked once about each distinct name.
    """
    found = {name: _ConstraintNames() for name, entry in scorer.entries.items() if entry.kind == "instructions"}
    if not found:
        return
    for prompt in chain(*sources):
        for reward, names in found.items():
            if applies(scorer.entries[reward], prompt):
                names.add(prompt)
    for reward, names in found.items():
        asked = {
            name: scorer.ask(reward, Prompt(content="", reference={"instruction_id_list": [name]}), "")
            for name in names.origins
        }
        if unknown := [name for name, verdict in asked.items() if wait_for(verdict).detail.startswith(UNKNOWN)]:
            lines = [printable(f"  {name!r:.100}, first in {names.origins[name]}") for name in unknown[:_MAX_LISTED]]
            if len(unknown) > _MAX_LISTED:
                lines.append(f"  and {len(unknown) - _MAX_LISTED} more")
            advice = "Register them with its option `constraints`, or remove their rows."
            raise InputError("\n".join([f"The reward {reward!r} does not know these constraints:", *lines, advice]))


class _ConstraintNames:
    """The distinct constraint names in a data set, with the first row that has each."""

    def __init__(self) -> None:
        self.origins: dict[str, str] = {}
        self._words: set[str] = set()

    def add(self, prompt: Prompt) -> None:
        """Record the constraints of one row. Parsing is slow, so a regex first checks whether any name is new."""
        stored = prompt.metadata if prompt.reference is None else prompt.reference
        words = _WORD.findall(",".join(_CONSTRAINT_FIELDS.findall(str(stored))))
        if not self._words.issuperset(words):
            with suppress(InvalidReference):  # such a row is left unscored when it comes up
                for constraint in read_constraints(stored):
                    self.origins.setdefault(constraint.name, prompt.origin)
                self._words.update(words)
