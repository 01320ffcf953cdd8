"""`rlhf verify`: finds the rows on which no response could ever earn a reward."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TextIO

from reward_server.protocol import Result
from rlhf.audit.answers import right_response
from rlhf.audit.audit import Audit
from rlhf.config.recipe import Recipe
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.data.table import Table
from rlhf.rewards.scorer import Scorer, applies
from rlhf.runtime.errors import InputError
from rlhf.runtime.event_loop import wait_for
from rlhf.runtime.text import printable
from rlhf.types import Prompt

_ROWS_IN_FLIGHT = 512
_PLACEHOLDER = "```python\npass\n```"

Questions = dict[str, tuple[Future[Result], bool]]  # by reward: the verdict, and whether it must be "right"


def verify(recipe: Recipe, audits: bool = False, findings: TextIO | None = None) -> int:
    """Prints each such row, and returns the exit status: 1 if there is one, or if the audit finds anything."""
    data = recipe.data
    tables = [Table(source, data, TRAIN_SPLITS, require_reference=False) for source in data.train]
    tables += [Table(source, data, EVAL_SPLITS, require_reference=False) for source in data.eval.values()]
    if not tables:
        raise InputError("data.train is missing. Name a file of prompts.")
    for table in tables:
        table.report_unused(None)
    faulty_rows = 0
    with Scorer(recipe) as scorer:
        for table in tables:
            faulty = 0
            for prompt, questions in _asked(scorer, table):
                if faults := list(_faults(scorer, prompt, questions)):
                    faulty += 1
                    print(printable(f"{prompt.origin}: {'; '.join(faults)}"))
            print(f"{table.source.path}: {len(table) - faulty} of {len(table)} rows can be scored")
            faulty_rows += faulty
        if audits:
            audit = Audit(recipe, scorer, findings)
            holes = sum(map(audit.play, tables))
            shared = audit.overlap(tables[: len(data.train)], tables[len(data.train) :])
            print(f"\n{holes} hole{'s' * (holes != 1)} found.")
            if recipe.rollout.environment_gives_rewards:
                print("What the environment itself pays was not audited.")
            return 1 if faulty_rows or holes or shared else 0
    if functions := [name for name, entry in scorer.entries.items() if entry.function]:
        print(f"Loaded, but not called: {', '.join(functions)}")
    return 1 if faulty_rows else 0


def _asked(scorer: Scorer, table: Table) -> Iterator[tuple[Prompt, Questions]]:
    """In the table's order, with later rows already on their way."""
    window: deque[tuple[Prompt, Questions]] = deque()
    verifiers = {name: entry for name, entry in scorer.entries.items() if entry.verifier}
    asked: set[str] = set()
    for index in range(len(table)):
        prompt, questions = table.prompt(index, None), {}
        for name, entry in list(verifiers.items()):
            if applies(entry, prompt):
                right = right_response(entry.kind, prompt)
                # A judge reads the rubric of an empty response, and spends no money on it.
                other = "" if entry.kind == "judge" and name in asked else _PLACEHOLDER
                questions[name] = scorer.ask(name, prompt, right or other), right is not None
                asked.add(name)
                if entry.kind == "reward_model":  # each item takes long, and it refuses no reference
                    del verifiers[name]
        window.append((prompt, questions))
        if len(window) > _ROWS_IN_FLIGHT:
            yield window.popleft()
    yield from window


def _faults(scorer: Scorer, prompt: Prompt, questions: Questions) -> Iterator[str]:
    if scorer.entries and not any(applies(entry, prompt) for entry in scorer.entries.values()):
        yield f"no reward applies to its data_source, {prompt.metadata.get('data_source')!r}"
    for name, (verdict, must_be_right) in questions.items():
        result = wait_for(verdict)
        if result.reward is None:
            yield f"{name} reports {result.status} ({result.detail!r})"
        elif must_be_right and result.reward < 1:
            yield f"{name} does not accept the row's own answer ({result.detail!r})"
