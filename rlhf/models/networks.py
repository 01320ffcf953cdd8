"""A transformers backbone and an output head, as one module over packed micro-batches."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification

from rlhf.config.recipe import LoraConfig
from rlhf.models.backbones import kernels, model_class
from rlhf.models.experts import Routing
from rlhf.models.families import FAMILIES
from rlhf.models.heads import PLAIN, HeadOptions, LogprobHead, ValueHead
from rlhf.models.kernels.attention import packed_attention
from rlhf.models.kernels.recurrence import accept_recurrence, packed_recurrence
from rlhf.models.lora.adapters import Targets, find_targets, load_stored_adapter
from rlhf.models.lora.merging import StartingAdapter, is_within, merge_stored_adapter
from rlhf.models.lora.tokens import TrainedTokens, token_ids
from rlhf.models.packing import MicroBatch
from rlhf.models.pretrained import Pretrained
from rlhf.models.shape import ModelShape
from rlhf.models.weight_io import PublishedLayout
from rlhf.runtime.accelerator import ON_GPU
from rlhf.runtime.errors import InputError, first_line
from rlhf.types import CANDIDATES

log = logging.getLogger(__name__)


class Network(nn.Module):
    """A backbone and a head that run on packed micro-batches. Parameters are named as in transformers' text model."""

    layout: PublishedLayout  # how the weights are named and shaped in an export; a critic has none
    starting_adapter: StartingAdapter | None = None
    targets: Targets  # once it has adapters
    trained_tokens: TrainedTokens | None = None
    rounding_key = ""  # the run's, which decides how trained weights round to bfloat16
    deterministic = True  # whether only kernels that add in a fixed order may run

    def __init__(self, backbone: Any, head: LogprobHead | ValueHead, source: Pretrained) -> None:
        super().__init__()
        self.model, self.lm_head, self.source = backbone.eval(), head, source
        self.shape, self.routing = ModelShape.of(source.config), Routing(backbone)
        accept_recurrence(backbone)

    def train(self, mode: bool = True) -> "Network":
        """Set the training mode, but keep dropout off, so that the logprobs are those that were sampled from."""
        super().train(mode)
        self.model.eval()
        return self

    def forward(self, batch: MicroBatch, sequence_group: Any = None, options: HeadOptions = PLAIN) -> Tensor:
        """Return the head's outputs as [this shard's sampled tokens, columns], which `lm_head.name_outputs` names.

        With a load-balancing loss there is one more column. `sequence_group` is the sequence-parallel process group.
        """
        where = batch.tree, batch.tokens.device, sequence_group
        mixers: dict[str, Any] = {"attention": packed_attention(*where, self.deterministic)}
        if self.source.family.recurrent:
            mixers["recurrence"] = packed_recurrence(*where)
        with self.routing.recording() as routed:
            hidden = self.model(
                input_ids=batch.tokens[None], position_ids=batch.positions[None], use_cache=False, **mixers
            ).last_hidden_state
        # A position may predict for several sequences. An embedding adds their gradients in a fixed order.
        predicting = nn.functional.embedding(batch.predicting, hidden[0])
        rows = self.lm_head(predicting, batch.targets, options, batch.columns.get(CANDIDATES))
        balancing = self.routing.count(routed, batch.predicting)
        return rows if balancing is None else torch.cat([rows, balancing], dim=1)

    def cast_and_move(self, dtype: torch.dtype, device: torch.device) -> None:
        """Put the parameters on `device` in `dtype`, one at a time, and the buffers too."""
        for parameter in self.parameters():
            # A copy on a CPU too, or the weights would change with the file that they are mapped from.
            parameter.data = parameter.data.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        self.move_buffers(device)

    def move_buffers(self, device: torch.device) -> None:
        """Put the buffers on `device`. They keep their dtype, which RoPE's frequencies and a router's bias need."""
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def add_adapters(self, lora: LoraConfig) -> None:
        """Freeze the network and add LoRA adapters. A value head, and the rows of `lora.train_tokens`, train too."""
        from peft import inject_adapter_in_model

        self.requires_grad_(False)
        self.targets = find_targets(self.model, lora)
        inject_adapter_in_model(self.targets.peft_config(lora.rank, lora.effective_alpha), self.model)
        self.model.enable_input_require_grads()  # or ZeRO-3 releases the first layer before its backward pass
        if isinstance(self.lm_head, ValueHead):
            self.lm_head.requires_grad_(True)
        if lora.train_tokens:
            ids = token_ids(self.source.tokenizer, lora.train_tokens, self.source.vocabulary)
            head = self.lm_head if isinstance(self.lm_head, LogprobHead) else None
            self.trained_tokens = TrainedTokens(ids, self.model.get_input_embeddings(), head)
        if not self.source.merges_adapter:
            load_stored_adapter(self.source.name, self.model, self.lm_head, self.trained_tokens)
        if not self.has_portable_adapter:
            log.warning(
                "No adapter is written, only the merged model: LoRA cannot express the sum of the new adapter and the "
                "one in %s. To get one, merge that first with `rlhf export`, and train from the result.",
                self.source.name,
            )

    @property
    def has_portable_adapter(self) -> bool:
        """Whether one PEFT adapter on the original base can express this LoRA and any adapter merged at loading."""
        start = self.starting_adapter
        if start is None:
            return True
        linear = (self.layout.whole_name(f"model.{name}") for name in self.targets.linear)
        has_lora = any(not is_within(name, list(start.replaced)) for name in linear)
        return start.terms is not None and has_lora and not self.targets.experts

    @property
    def adapted_layers(self) -> dict[str, Any]:
        return {name: module for name, module in self.named_modules() if hasattr(module, "lora_A")}

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Switch off the adapters for a block, so that the network is its base model."""
        self._enable_adapters(False)
        try:
            yield
        finally:
            self._enable_adapters(True)

    def _enable_adapters(self, enabled: bool) -> None:
        for layer in self.adapted_layers.values():
            layer.enable_adapters(enabled)
        if self.trained_tokens:
            self.trained_tokens.enabled = enabled


def language_model(source: Pretrained, dtype: torch.dtype | None, temperature: float = 1.0) -> Network:
    """Load a model whose head gives logprobs at `temperature`."""
    model, start = load_model(source, dtype, **kernels(ON_GPU))
    network = network_of(model, source, temperature)
    network.layout, network.starting_adapter = PublishedLayout(model, source.weights), start
    return network


def reward_model(source: Pretrained, dtype: torch.dtype | None) -> Network:
    """Load a classifier whose head gives one score. If the checkpoint has no such head, it starts at zero."""
    model, start = load_model(source, dtype, AutoModelForSequenceClassification, **kernels(ON_GPU))
    network = network_of(model, source)
    network.layout, network.starting_adapter = PublishedLayout(model), start
    return network


def network_of(model: Any, source: Pretrained, temperature: float = 1.0) -> Network:
    """Wrap a transformers language model or classifier as a `Network` that shares its weights."""
    if model.get_output_embeddings() is None:
        return Network(model.get_decoder(), ValueHead(model.score.weight), source)
    family, config = source.family, source.text_config
    weight, cap = model.get_output_embeddings().weight, family.logit_cap(config)
    head = LogprobHead(weight, temperature * family.logit_divisor(config), cap)
    return Network(model.get_decoder(), head, source)


def value_model(source: Pretrained, dtype: torch.dtype | None) -> Network:
    """Load a critic. A reward model keeps its head, and any other model gets a new one, whose values start at 0."""
    if source.is_classifier and source.config.num_labels == 1:
        return reward_model(source, dtype)
    # An adapter's names are those of the model with its head. Without one, the checkpoint need not have a head.
    backbone = load_model(source, dtype, None if source.has_adapter else AutoModel, **kernels(ON_GPU))[0].get_decoder()
    weight = nn.Parameter(torch.zeros(1, source.text_config.hidden_size, dtype=backbone.dtype))
    return Network(backbone, ValueHead(weight), source)


def load_model(
    source: Pretrained, dtype: torch.dtype | None, kind: Any = None, **keywords: Any
) -> tuple[Any, StartingAdapter | None]:
    """Load `source` with transformers, and return the model and a record of the adapter merged into it, or None.

    `kind` is the auto class. Pass no `dtype` for a model that will compute in bfloat16. Its weights then stay as they
    are stored, in mapped files that a node's ranks share.
    """
    config = copy.deepcopy(source.config)
    config.dtype = config.get_text_config().dtype = None  # the weights say what they are
    config.get_text_config().vocab_size = source.base_vocabulary
    try:
        model, report = (kind or model_class(config)).from_pretrained(
            source.weights, config=config, dtype=dtype or "auto", output_loading_info=True, **keywords
        )
    except OSError as error:
        raise InputError(f"the weights of {source.name} cannot be opened: {error}") from None
    except (ValueError, KeyError) as error:
        if config.model_type in FAMILIES:
            raise
        raise InputError(f"{source.name} cannot be built with packed attention: {first_line(error)}") from None
    if missing := sorted(set(report["missing_keys"]) - {"score.weight"}):
        raise InputError(f"{source.name} has no weights for {', '.join(missing[:3])}.")
    if report["missing_keys"]:
        nn.init.zeros_(model.score.weight)
    if source.has_adapter and source.merges_adapter:
        return merge_stored_adapter(model, source.name, dtype or torch.bfloat16)
    return model, None
