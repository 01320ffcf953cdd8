"""A recipe's rewards as one: who scores which sample, and the weighted sum."""

import json
import logging
import math
import os
import statistics
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from typing import Self
from weakref import WeakKeyDictionary

from reward_server.protocol import TOKEN_VARIABLE, Result
from reward_server.secrets import redact
from rlhf.chat.reasoning import THINKING
from rlhf.config.recipe import Recipe
from rlhf.config.rewards import RewardConfig, by_name
from rlhf.rewards.correctness import ENVIRONMENT, Correctness, Values
from rlhf.rewards.embedded import EmbeddedServer
from rlhf.rewards.function_process import FunctionProcess
from rlhf.rewards.functions import FunctionLoop, Progress, RewardFunction, Scores
from rlhf.rewards.remote import RemoteVerifier
from rlhf.runtime.errors import RunError
from rlhf.runtime.event_loop import EventLoop, wait_for
from rlhf.runtime.user_code import load_object
from rlhf.types import MAX_REWARD, Message, Prompt, Sample, Vote, prefill_of

log = logging.getLogger(__name__)

_COUNTED = {"error": "errors", "timeout": "timeouts", "invalid_reference": "invalid_references"}
_READ_ONLY_THE_ROW = ("math", "code", "instructions", "format", "reasoning_gym")


def needs_reference(rewards: Iterable[RewardConfig]) -> bool:
    """Whether every row must have an answer. Verifiers other than `math` can read other columns, or need none."""
    return any(entry.kind == "math" and not entry.data_sources for entry in rewards)


def applies(entry: RewardConfig, prompt: Prompt) -> bool:
    source = str(prompt.metadata.get("data_source") or "").strip().casefold()
    return not entry.data_sources or any(fnmatchcase(source, pattern.casefold()) for pattern in entry.data_sources)


class Scorer:
    """A context manager. `start` and `finish` may be called from several threads."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.last_step = recipe.train.steps or 1  # for functions; a run of epochs knows it once its data is open
        self.entries = by_name(recipe.rewards)
        self._verifiers: dict[str, RemoteVerifier] = {}
        self._functions: dict[str, RewardFunction | FunctionProcess] = {}
        self._lock = threading.Lock()
        self._started: WeakKeyDictionary[Sample, dict[str, Future[Result]]] = WeakKeyDictionary()
        self._extracting: set[str] = set()  # the rewards that have reported an answer
        self._warned: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            embedded = {name: entry for name, entry in self.entries.items() if entry.verifier and not entry.url}
            if embedded:
                server = EmbeddedServer(embedded)
                stack.callback(server.close)
            # Two loops, so that an async function that blocks cannot stall the HTTP client.
            self._http, function_loop = EventLoop("reward-client"), FunctionLoop()
            stack.callback(function_loop.close)
            stack.callback(self._http.close)
            for index, (name, entry) in enumerate(self.entries.items()):
                if entry.process:
                    self._functions[name] = stack.enter_context(closing(FunctionProcess(name, index, self._recipe)))
                elif entry.function:
                    function = load_object(entry.function, f"rewards.{index}.function")
                    self._functions[name] = RewardFunction(name, function, entry.options, self._recipe, function_loop)
                elif entry.verifier and entry.url:
                    verifier = RemoteVerifier(entry.verifier, entry.url, os.environ.get(TOKEN_VARIABLE), entry)
                    self._connect(name, verifier, stack)
                    self._http.call(verifier.check, f"rewards.{index}")
            if embedded:
                server.wait_until_ready()
            for name, entry in embedded.items():
                self._connect(name, RemoteVerifier(name, [server.url], server.token, entry), stack)
            self._stack = stack.pop_all()
        return self

    def _connect(self, name: str, verifier: RemoteVerifier, stack: ExitStack) -> None:
        self._verifiers[name] = verifier
        stack.callback(self._http.call, verifier.close)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self, sample: Sample) -> None:
        """Sends a finished sample to its verifiers, and does not wait."""
        entries = ((name, self.entries[name]) for name in self._verifiers)
        names = [name for name, entry in entries if applies(entry, sample.prompt) and not entry.fallback_for]
        with self._lock:
            if sample not in self._started:
                self._started[sample] = {name: self._ask_about(name, sample) for name in names}

    def ask(
        self, name: str, prompt: Prompt, response: str, truncated: bool = False, opening: list[Message] | None = None
    ) -> Future[Result]:
        """One verifier's coming verdict. `opening` is an outside agent's first request."""
        seen = opening or (prompt.messages if prompt.system_prompt else prompt.content)
        item = {
            "prompt": seen if _reads_chats(self.entries[name]) else prompt.content,
            "response": response,
            "reference": prompt.reference,
            "metadata": prompt.metadata,
        } | ({"truncated": True} if truncated else {})
        return self._http.submit(self._verifiers[name].score(json.dumps(item).encode()))

    def judge(self, name: str, samples: list[Sample]) -> list[Result | None]:
        """One reward's verdicts, with nothing recorded."""
        return self._results(name, samples, 1, {})[0]

    def finish(self, samples: Sequence[Sample], step: int) -> dict[str, float]:
        """Fills in the samples' rewards, and returns metrics. Functions run on the caller's thread."""
        for sample in samples:
            self.start(sample)
        with self._lock:
            started = {sample: self._started.pop(sample, {}) for sample in samples}
        metrics: dict[str, float] = {}
        results: dict[str, dict[Sample, Result | None]] = {}
        # Functions first, as verifiers work meanwhile.
        for name in sorted(self.entries, key=lambda n: 2 if self.entries[n].fallback_for else n in self._verifiers):
            entry = self.entries[name]
            chosen = [sample for sample in samples if applies(entry, sample.prompt)]
            if entry.function:  # it would trip over a failed environment's state, and that sample is unscored already
                chosen = [one for one in chosen if not one.environment or one.environment.instance is not None]
            if entry.fallback_for:
                chosen = [sample for sample in chosen if _rejects(results[entry.fallback_for].get(sample))]
                metrics[f"reward/{name}/asked"] = len(chosen)
            values, logged = self._results(name, chosen, step, started)
            results[name] = dict(zip(chosen, values, strict=True))
            metrics |= {f"reward/{name}/{key}": value for key, value in logged.items()}
            # A fallback sees only rejected responses, and a vote among those would be lost every time.
            if not entry.fallback_for and any(result and result.extracted is not None for result in values):
                self._extracting.add(name)
        own = [{name: result for name in self.entries if (result := results[name].get(sample))} for sample in samples]
        for sample, verdicts in zip(samples, own, strict=True):
            sample.environment = None  # frees it for another episode
            self._record(sample, verdicts)
        batch = list(map(self._values, samples))
        correctness = Correctness(self.entries, batch, self._extracting, self._recipe.eval.metric)
        for sample, verdicts, given in zip(samples, own, batch, strict=True):
            if first := next((name for name in verdicts if name in self._extracting), None):
                sample.vote = Vote(verdicts[first].extracted or "", correctness.accepts(first, given))
            if sample.failure != "outage":
                sample.correct = sample.failure is None and correctness.is_right(given)
        for name in self.entries:
            metrics |= _metrics(name, list(filter(None, results[name].values())))
        return metrics

    def _results(
        self, name: str, samples: list[Sample], step: int, started: dict[Sample, dict[str, Future[Result]]]
    ) -> Scores:
        if name in self._functions:
            return self._functions[name].score(samples, Progress(step, self.last_step)) if samples else ([], {})
        coming = [started.get(sample, {}).get(name) or self._ask_about(name, sample) for sample in samples]
        return list(map(wait_for, coming)), {}

    def _ask_about(self, name: str, sample: Sample) -> Future[Result]:
        # An empty response must not earn by its prefill.
        prefill = prefill_of(sample.prompt.content) if sample.response.strip() else ""
        start = THINKING * sample.thinking_is_open + prefill
        return self.ask(name, sample.prompt, start + sample.response, sample.truncated, sample.opening)

    def _record(self, sample: Sample, results: dict[str, Result]) -> None:
        sample.rewards = {name: result.reward for name, result in results.items()}
        for name, result in results.items():
            if result.status != "ok":
                sample.details[name] = redact(f"{result.status}: {result.detail}")
            elif result.detail:
                sample.details[name] = result.detail
            if result.reward is None and not result.caused_by_response:
                self._warn_once(name, result.status, sample, f"{name} reports {sample.details[name]!r}")
        terms = [None if value is None else self.entries[name].weight * value for name, value in sample.rewards.items()]
        has_other = self._recipe.rollout.environment_gives_rewards or sample.environment_reward
        if self.entries and not terms and not has_other:
            source = sample.prompt.metadata.get("data_source")
            self._warn_once("", "", sample, f"no reward applies to it (its data_source is {source!r})")
            terms.append(None)
        total = sum(math.nan if term is None else term for term in (*terms, sample.environment_reward))
        if abs(total) > MAX_REWARD:
            given = ", ".join(f"{name} gave {value}" for name, value in sample.rewards.items()) or "by its environment"
            raise RunError(
                f"{sample.prompt.origin or 'A sample'} has the reward {total:g} ({given}). Keep rewards within "
                f"±{MAX_REWARD:g}, or the gradient overflows."
            )
        sample.reward = total if math.isfinite(total) else None
        replaced = {self.entries[name].fallback_for for name, result in results.items() if result.status == "ok"}
        if any(_is_caused_by_response(result) for name, result in results.items() if name not in replaced):
            sample.failure = "response"
        elif sample.reward is None:
            sample.failure = sample.failure or "outage"

    def _values(self, sample: Sample) -> Values:
        if not self._recipe.rollout.environment_gives_rewards:
            return sample.rewards
        earned, activity = sample.environment_reward, sample.activity
        if earned is not None and activity and not activity.ended_on_penalty:
            earned -= activity.penalties  # what the turns before cost does not make a win wrong
        return sample.rewards | {ENVIRONMENT: earned}

    def _warn_once(self, name: str, status: str, sample: Sample, reason: str) -> None:
        if (name, status) not in self._warned:
            self._warned.add((name, status))
            log.warning(
                "%s is unscored: %s. Others like it are only counted.", sample.prompt.origin or "A sample", reason
            )


def _reads_chats(entry: RewardConfig) -> bool:
    """Whether a verifier gets the system prompt. A service may have a judge or a reward model under any name."""
    return entry.kind not in _READ_ONLY_THE_ROW if entry.url else entry.kind in ("judge", "reward_model")


def _is_caused_by_response(result: Result) -> bool:
    return result.status == "timeout" or result.caused_by_response


def _rejects(result: Result | None) -> bool:
    return result is not None and result.reward is not None and result.reward <= 0


def _metrics(name: str, results: list[Result]) -> dict[str, float]:
    if not results:
        return {}
    metrics = {label: float(sum(result.status == status for result in results)) for status, label in _COUNTED.items()}
    if scores := [result.reward for result in results if result.reward is not None]:
        metrics["mean"] = statistics.fmean(scores)
    return {f"reward/{name}/{key}": value for key, value in metrics.items()}
