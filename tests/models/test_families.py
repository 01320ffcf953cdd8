import ast
import re

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

import rlhf
from rlhf.models.families import FAMILIES
from rlhf.models.kernels.attention import IMPLEMENTATION, packed_attention
from rlhf.models.kernels.fused_layers import fuse_layers
from rlhf.models.kernels.linear import speed_up_linear_layers
from rlhf.models.packing import pack
from tests.support import families
from tests.support.models import load
from tests.support.runs import ROOT
from tests.support.samples import sequence

CPU = torch.device("cpu")


def backbone_of(architecture, **config):
    sizes = {"vocab_size": 16, "hidden_size": 8, "head_dim": 4, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return AutoModel.from_config(
        AutoConfig.for_model(architecture, **sizes | config), attn_implementation=IMPLEMENTATION
    )


def run(backbone, **arguments):
    batch = pack([sequence(prompt=[5, 6], response_tokens=[7, 8])], 0, 1, CPU)
    arguments |= {"position_ids": batch.positions[None], "attention": packed_attention(batch.tree, CPU)}
    return backbone(batch.tokens[None], use_cache=False, **arguments).last_hidden_state


def classes_of(family):
    return {family.norm, family.mlp, family.attention, family.router, family.recurrent} - {None}


def test_no_other_source_file_spells_a_model_type_or_a_familys_class():
    classes = [name for family in FAMILIES.values() for name in classes_of(family)]
    spelled = re.compile(rf"\b({'|'.join([*FAMILIES, *classes])})\b")
    files = {
        str(path.relative_to(ROOT))
        for path in (ROOT / "rlhf").rglob("*.py")
        if spelled.search(ast.unparse(ast.parse(path.read_text())))  # less its comments
    }
    assert files == {"rlhf/models/families.py"}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_record_says_what_transformers_builds(tiny, family):
    built = {type(module).__name__ for module in load(tiny(family.model_type)).get_decoder().modules()}
    assert classes_of(family) <= built
    assert {name for name in built if re.search("Router|DeltaNet", name)} <= classes_of(family)


def test_the_tests_have_a_model_of_every_family():
    assert set(FAMILIES) == {"llama", "mistral", "qwen2", "qwen3", *families.FAMILIES}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["position_bias", "attention_mask"])
def test_an_argument_that_attention_does_not_know_is_an_error(fused, name):
    backbone = backbone_of("llama")
    if fused:
        fuse_layers(backbone)
    with pytest.raises(rlhf.RunError, match=name):
        run(backbone, **{name: torch.zeros(1, 1, 3, 3)})


def test_kernels_leave_alone_the_classes_that_they_do_not_know():
    class Doubled(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    backbone, other = backbone_of("llama"), backbone_of("gemma2")
    first, second = backbone.layers
    first.input_layernorm, first.mlp, second.mlp.up_proj = other.norm, other.layers[0].mlp, Doubled(8, 8)
    expected = run(backbone)
    fuse_layers(backbone)
    speed_up_linear_layers(backbone)
    assert type(second.input_layernorm).__module__ == "rlhf.models.kernels.fused_layers"
    torch.testing.assert_close(run(backbone), expected)
