"""Reads recipe files, overrides and `${env:NAME}` into one mapping of settings, before any of it is validated."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from reward_server.secrets import REFERENCE, is_secret, masked, remember
from rlhf.config.recipe import OTHER_LENGTH
from rlhf.config.section import Unquoted
from rlhf.runtime.errors import InputError

Settings = dict[str, Any]
Location = tuple[str | int, ...]

SHIPPED = Path(str(files("rlhf.configs")))
MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 64
MAX_REPEATED_CHARS = 2**18  # that all of a file's aliases stand for

_MAY_HOLD_A_SECRET = re.compile(r"key|token|secret|pass|auth|cred|cookie|@", re.IGNORECASE)


def shipped_recipes() -> list[str]:
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.yaml"))


def read_layers(name: str, folder: Path = Path(), children: tuple[Path, ...] = ()) -> list[tuple[Settings, bytes]]:
    """The file's settings, after those of the recipes that it `extends`."""
    path = _find(name, folder, children)
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over a recipe's limit of 1 MiB. If it is data, name it in data.train.")
    if len(children) == MAX_DEPTH:
        raise InputError(f"{children[0]} extends more than {MAX_DEPTH} recipes in a row")
    settings = read_yaml(path, _Loader)
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold keys and values, such as `model: {{name: ...}}`")
    settings = _with_folder(settings, path.parent)
    parent = expand(settings.pop("extends", None), "extends")
    inherited = read_layers(str(parent), path.parent, (*children, path)) if parent else []
    return [*inherited, (settings, path.read_bytes())]


def combine(layers: Sequence[Settings], overrides: Iterable[str] = ()) -> Settings:
    """Put each layer over those before it, and the overrides over all."""
    settings = layers[0]
    for layer in layers[1:]:
        settings = _without_replaced_length(settings, layer)
        # A heading with nothing under it changes nothing.
        settings = settings | {
            key: _merge(settings.get(key), own) for key, own in layer.items() if own not in (None, {})
        }
    changes = [_parse_override(override) for override in overrides]
    settings = _without_replaced_length(settings, _overridden({}, changes))
    return _overridden(settings, changes)


def _overridden(settings: Settings, changes: list[tuple[str, Any]]) -> Settings:
    for key, value in changes:
        settings = _set(settings, key.split("."), value, key)
    return settings


def _without_replaced_length(settings: Settings, later: Settings) -> Settings:
    """A later layer that gives steps or epochs says how long the run is, so the earlier one of the two must go."""
    train, given = settings.get("train"), later.get("train")
    if not isinstance(train, dict) or not isinstance(given, dict) or not any(map(given.get, OTHER_LENGTH)):
        return settings
    return settings | {"train": {key: value for key, value in train.items() if key not in OTHER_LENGTH}}


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w/-]+)*", key):
        raise InputError(f"{masked(override)!r} is not an override; write key=value, such as train.steps=10")
    try:
        # The key's own levels count, or the run could not read its config.yaml again.
        return key, _Loader(text or "null", depth=key.count(".") + 1).get_single_data()
    except PastLimit as error:
        raise InputError(f"the override of {key:.80} is refused: {error.problem}") from None
    except yaml.YAMLError as error:
        if _MAY_HOLD_A_SECRET.search(override):  # text that does not parse cannot be masked, so none is quoted
            raise InputError(f"{key}: the value is not YAML. Put text, and any ${{env:NAME}}, in quotes.") from None
        raise InputError(f"{key}: {text!r} is not YAML. If it is text, put it in quotes.\n{error}") from None


def _find(name: str, folder: Path, children: tuple[Path, ...]) -> Path:
    candidates = [folder / Path(name).expanduser(), SHIPPED / f"{name}.yaml"]
    for path in (candidate.resolve() for candidate in candidates if candidate.is_file()):
        if path in children:
            raise InputError(f"{path} extends itself")
        return path
    nearest = get_close_matches(name, shipped_recipes(), 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Shipped recipes: {', '.join(shipped_recipes())}."
    raise InputError(f"{name} is neither a recipe file nor a shipped recipe. {hint}")


def _with_folder(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _with_folder(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_folder(item, folder) for item in value]
    return value.replace("${here}", str(folder)) if isinstance(value, str) and "${here}" in value else value


def _merge(base: Any, update: Any) -> Any:
    if isinstance(base, dict) and isinstance(update, dict) and update:
        return base | {key: _merge(base.get(key), value) for key, value in update.items()}
    return update


def _set(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return _merge(node, value)
    head, *rest = path
    if isinstance(node, list):
        if not head.isdecimal() or int(head) >= len(node):
            raise InputError(f"{key}: {head!r} should be an index into a list of {len(node)}, counted from 0")
        return [_set(item, rest, value, key) if index == int(head) else item for index, item in enumerate(node)]
    node = node if isinstance(node, dict) else {}
    return node | {head: _set(node.get(head), rest, value, key)}


def references_in(settings: dict[str, Any]) -> dict[str, str]:
    """Return each value that names a variable, as it was written, by its `place`."""
    return {place(at): value for at, value in leaves(settings) if isinstance(value, str) and REFERENCE.search(value)}


def with_variables(settings: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(settings, lambda at, value: expand(value, ".".join(map(str, at))))


def expand(value: Any, key: str) -> Any:
    """Put the variables' values into `value`. `key` is the recipe key that holds it."""
    if not isinstance(value, str) or "${env:" not in value:
        return value
    if "${env:" in REFERENCE.sub("", value):
        raise InputError(f"{key}: write ${{env:NAME}}, with a variable's name and nothing else between the braces.")
    for name in REFERENCE.findall(value):
        if name not in os.environ:
            raise InputError(f"{key} reads the environment variable {name}, which is not set. Export it.")
        if re.search(rf"://[^\s/]*:\$\{{env:{name}\}}@", value):  # a slash in it would keep the URL from parsing
            remember(os.environ[name], "password")
        remember(os.environ[name], name)
    text = REFERENCE.sub(lambda match: os.environ[match[1]], value)
    return text if is_secret(key.rpartition(".")[2], text) else Unquoted(text)  # a key of digits stays text


def place(location: Location) -> str:
    """Name a value so that its short and long forms agree, as `data.train` and `data.train.0.path` do."""
    parts = [part for part in location if part != 0]
    if parts[:3] == ["data", "eval", "eval"]:
        del parts[2]
    if parts[:1] == ["data"] and parts[-1] == "path" and "options" not in parts:
        parts.pop()
    return ".".join(map(str, parts))


def leaves(value: Any, location: Location = ()) -> Iterator[tuple[Location, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*location, key))
    else:
        yield location, value


def map_leaves(value: Any, change: Callable[[Location, Any], Any], location: Location = ()) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*location, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*location, index)) for index, item in enumerate(value)]
    return change(location, value)


class BoundedLoader(yaml.SafeLoader):
    """Measures each node as it would be with its aliases written out, before any value is built."""

    def __init__(self, stream: Any, depth: int = 0) -> None:
        super().__init__(stream)
        self._depth, self._repeated = depth, 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}  # size and height, once the node is whole

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        self._require_depth(1, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node
        if isinstance(event, yaml.AliasEvent):
            self._repeat(node, event)
        else:
            self._measures[node] = self._measure(node)
        return node

    def _repeat(self, node: yaml.Node, alias: yaml.AliasEvent) -> None:
        if node not in self._measures:
            raise _refusal(f"the alias *{alias.anchor} stands inside the value that it names", alias)
        size, height = self._measures[node]
        self._require_depth(height, alias)
        self._repeated += size
        if self._repeated > MAX_REPEATED_CHARS:
            raise _refusal(f"its aliases stand for more than {MAX_REPEATED_CHARS:,} characters", alias)

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 2, 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        measures = [self._measures[child] for child in children]
        return sum(size for size, _ in measures) + 2, max((height for _, height in measures), default=0) + 1

    def _require_depth(self, height: int, event: yaml.Event) -> None:
        if self._depth + height > MAX_DEPTH:
            raise _refusal(f"it is nested more than {MAX_DEPTH} levels deep", event)


class PastLimit(yaml.MarkedYAMLError):
    """The text may well be YAML, but it asks for too much."""


def _refusal(problem: str, event: Any) -> PastLimit:
    return PastLimit(problem=problem, problem_mark=event.start_mark)


class _Loader(BoundedLoader):
    """Leaves scalars as they were typed, and refuses a repeated key, which would silently drop a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():  # a tag can bring any node here
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key should be a word. Put text that starts with a brace in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads `1e-6` as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[0-9.]+[eE][-+]?[0-9]+$"), list("-0123456789"))
for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: Unquoted(node.value))


def _hidden_cause(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if found := re.match(r" *(?:-|[\w-]+:)?([\t\xa0])", line):
                mark = "tab" if found[1] == "\t" else "no-break space"
                return f"\nLine {number} has a {mark}. Type plain spaces there."
    return ""


def read_yaml(path: Path, loader: type[BoundedLoader] = BoundedLoader) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.load(file, loader)
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        raise InputError(f"{path} is not readable as YAML: {error}{_hidden_cause(path)}") from None
    except (yaml.YAMLError, OSError, ValueError) as error:  # a ValueError for a date such as 2026-13-01
        raise InputError(f"{path} is not readable as YAML: {error}") from None
