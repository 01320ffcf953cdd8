"""A reward model is transformers' sequence classifier with one output. This describes a pretrained model as one."""

import copy
from dataclasses import replace

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS
from transformers.utils import CONFIG_NAME

from rlhf.models.families import FAMILIES
from rlhf.models.model_files import TOKENIZER_CONFIG, editing, set_chat_template
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError

_JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}{{ eos_token }}"


def as_classifier(source: Pretrained) -> Pretrained:
    kind, named = source.config.model_type, f"model.name={source.name}"
    if kind not in CLASSIFIERS or kind not in FAMILIES:
        why = "is not a listed family" if kind in CLASSIFIERS else "has no sequence classifier in transformers"
        raise InputError(
            f"{named} is a {kind} model, which {why}, so it cannot be a reward model. "
            f"These can: {', '.join(sorted(FAMILIES.keys() & CLASSIFIERS.keys()))}."
        )
    if source.is_classifier and source.config.num_labels != 1:
        raise InputError(f"{named} is a classifier of {source.config.num_labels} labels. A reward model has one.")
    # The classifier reads the last token that is not padding. TRL takes that token from the tokenizer.
    tokenizer, files = source.tokenizer, dict(source.files)
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= source.vocabulary:
        tokenizer.pad_token = tokenizer.eos_token
        for name in (TOKENIZER_CONFIG, *files.keys() & {"special_tokens_map.json"}):
            with editing(files, name) as settings:
                settings["pad_token"] = tokenizer.pad_token
    config = copy.deepcopy(source.config)
    # Only the export gets the pad token: a model that is built with one gives that token's embedding no gradient.
    config.update({"architectures": [CLASSIFIERS[kind]], "num_labels": 1})
    with editing(files, CONFIG_NAME) as stored:
        labels = {str(number): label for number, label in config.id2label.items()}
        stored |= {"architectures": config.architectures, "id2label": labels, "label2id": config.label2id}
        stored.pop("num_labels", None)
        stored["pad_token_id"] = stored.get("text_config", stored)["pad_token_id"] = tokenizer.pad_token_id
    if not tokenizer.chat_template:  # whatever scores a chat must then see the plain text that was trained on
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        set_chat_template(files, "{{ bos_token }}" + _JOINED if adds_bos else _JOINED)
    return replace(source, config=config, files=files)
