"""`data.chat_template`: a template from a file or from another model, and giving it to the model that is trained."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer
from transformers.utils import GENERATION_CONFIG_NAME

from rlhf.chat.template import read_template_file
from rlhf.models.hub import HUB_NAME, described_in
from rlhf.models.pretrained import Pretrained, find_file
from rlhf.runtime.errors import InputError, first_line
from rlhf.runtime.fingerprints import digest
from rlhf.runtime.text import printable

_FILE_SUFFIX = re.compile(r"\.(j2|ji\w+|txt|json|te?m?pl\w*|ya?ml)", re.IGNORECASE)


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template, and the tokens that it relies on if it comes from a model."""

    source: str | None  # in Jinja; None for no template
    variables: dict[str, str]  # the special tokens that it reads by name, such as `eos_token`
    controls: list[AddedToken]  # the added tokens that it writes, in the order of their ids
    stops: list[str]  # those of them at which its own model stops


def names_a_model(setting: str) -> bool:
    """Return whether `data.chat_template` is a model's folder or hub name, and so not a file's path or `none`."""
    path = Path(setting).expanduser()
    is_hub_name = HUB_NAME.fullmatch(setting) and not _FILE_SUFFIX.fullmatch(path.suffix)
    try:
        return setting.lower() != "none" and (path.is_dir() or (bool(is_hub_name) and not path.parent.exists()))
    except OSError:  # reading it as a file explains why
        return False


def read_chat_template(setting: str) -> ChatTemplate:
    """Return the template that `data.chat_template` names. Raise InputError if there is none there."""
    if not names_a_model(setting):
        return ChatTemplate(read_template_file(setting), {}, [], [])
    name = described_in(str(Path(setting).expanduser()))
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        source = tokenizer.chat_template or _read_json(name, "chat_template.json").get("chat_template")
        stop_ids = _read_json(name, GENERATION_CONFIG_NAME).get("eos_token_id")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"data.chat_template={setting} is neither a file nor a model that can be opened: {first_line(error):.300}"
        ) from None
    if not (source := _joined(source) if isinstance(source, dict) else source):
        raise InputError(f"data.chat_template={setting} is a model without a chat template. Name its instruct version.")
    variables = {key: text for key, text in tokenizer.special_tokens_map.items() if re.search(rf"\b{key}\b", source)}
    written = "\n".join([source, *variables.values()])
    added = sorted(tokenizer.added_tokens_decoder.items())
    controls = {number: token for number, token in added if token.content.strip() and token.content in written}
    stops = {tokenizer.eos_token_id, *(stop_ids if isinstance(stop_ids, list) else [stop_ids])}
    stop_texts = [token.content for number, token in controls.items() if number in stops]
    return ChatTemplate(source, variables, list(controls.values()), stop_texts)


def model_template_fingerprint(setting: str | None) -> dict[str, str]:
    """Return `{setting: hash}` of the template and its tokens if `data.chat_template` names a model, or else `{}`."""
    if not setting or not names_a_model(setting):
        return {}
    template = read_chat_template(setting)
    texts = [template.source or "", *template.variables.values(), *map(str, template.controls), *template.stops]
    return {setting: digest(texts)}


def apply_chat_template(model: Pretrained, setting: str) -> tuple[list[str], list[str]]:
    """Give `model`, and the files that it exports, the template that `data.chat_template` names.

    Returns the tokens that were added to its vocabulary, and those at which the template's own model stops.
    """
    template, own = read_chat_template(setting), model.tokenizer.special_tokens_map
    added = _add_controls(model, template.controls, setting)
    # A base's `eos_token` ends a document, where the template's own model ends a turn with another.
    assignments = "".join(
        f"{{% set {key} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for key, text in template.variables.items()
        if own.get(key) != text
    )
    model.use_chat_template(template.source and assignments + template.source)
    known = model.tokenizer.get_added_vocab()
    return added, [token for token in template.stops if token in known]


def _add_controls(model: Pretrained, controls: list[AddedToken], setting: str) -> list[str]:
    """Make each of `controls` an added token of the model, and return those that took a spare row of its embedding.

    If the rows are too few, a token that is not special is left to be spelled in pieces, and a special one is refused.
    """
    tokenizer = model.tokenizer
    if not (missing := [token for token in controls if token.content not in tokenizer.get_added_vocab()]):
        return []
    known, spare = tokenizer.get_vocab(), max(model.vocabulary - len(tokenizer), 0)
    if sum(token.content not in known for token in missing) > spare:
        missing = [token for token in missing if token.special or token.content in known]
    new = [token.content for token in missing if token.content not in known]
    if len(new) > spare:
        raise InputError(
            f"data.chat_template={setting} writes {_listed(new)}, which model.name={model.name} lacks, and its "
            f"embedding has spare rows for {spare}. Choose a model of the same family, or add the tokens and resize it."
        )
    model.add_tokens(missing)
    return new


def _joined(named: dict[str, str]) -> str | None:
    """Return one template that chooses between a model's named ones as transformers does."""
    if "default" not in named or "tool_use" not in named:
        return named.get("default")
    # Jinja drops the line break after a block, and a template's last one.
    with_tools, plain = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{plain}{{% endif %}}"


def _read_json(name: str, file: str) -> dict[str, Any]:
    path = find_file(name, file)
    return json.loads(path.read_bytes()) if path else {}


def _listed(tokens: Iterable[str]) -> str:
    return f"{printable(' '.join(tokens)):.200}"
