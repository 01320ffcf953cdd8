"""A comparison, for the terminal."""

from collections.abc import Iterator
from typing import Any

from rlhf.evaluation.headline import written
from rlhf.reporting.console import gist
from rlhf.runtime.text import printable

FEW_CHANGES = 10  # below which the differences are too far from normal for the interval to be trusted


def describe(comparison: dict[str, Any]) -> str:
    runs = zip(("first: ", "second:"), comparison["runs"], strict=True)
    lines = [f"{label} {run['folder']}, {run.get('model') or 'step ' + str(run['step'])}" for label, run in runs]
    lines += [f"warning: {warning}" for warning in comparison["warnings"]]
    for found in comparison["differences"]:
        lines += ["", *_difference(found, comparison["metric"])]
    return printable("\n".join(lines))


def _difference(found: dict[str, Any], metric: str) -> Iterator[str]:
    def signed(value: float) -> str:
        return "+" * (value >= 0) + written(value, metric).removesuffix("%")

    def change(first: float, second: float) -> str:
        return f"{written(first, metric)} -> {written(second, metric)}"

    changed, interval = found["better"] + found["worse"], found["interval"]
    means = change(found["first"], found["second"])
    yield f"{found['set']}, {found['mode']}, {found['prompts']} prompt{'s' * (found['prompts'] > 1)}: {metric} {means}"
    size = signed(found["difference"]) + " points" * (metric == "accuracy")
    bounds = f", 95% interval [{', '.join(map(signed, interval))}]" if interval else ""
    yield f"  difference {size}{bounds}: {_verdict(changed, interval)}"
    yield f"  {found['better']} better, {found['worse']} worse, {found['prompts'] - changed} the same"
    for example in found["worst"]:
        first, second = example["first"], example["second"]
        yield f"  row {second['row']}, {change(first['value'], second['value'])}: {gist(example['prompt'])}"
        yield f"    first:  {gist(first['response'])}"
        yield f"    second: {'(the prompt was dropped)' if second['response'] is None else gist(second['response'])}"


def _verdict(changed: int, interval: tuple[float, float] | None) -> str:
    if changed < FEW_CHANGES or not interval:
        return "too few prompts changed to trust an interval" if changed else "no prompt changed"
    low, high = interval
    return "the second is better" if low > 0 else "the second is worse" if high < 0 else "no clear difference"
