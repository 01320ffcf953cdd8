"""The doctor's line for a model's family passes on every family, shrunk from its published sizes."""

import pytest
from transformers import AutoConfig

import rlhf
from rlhf.doctor.parts import PartContext, Status
from rlhf.doctor.tiny_runs import shrink, write_model
from rlhf.doctor.training_checks import check_family
from rlhf.runtime.ranks import run_job
from tests.support.families import FAMILIES


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.integration if name == "gemma4" else pytest.mark.slow) for name in FAMILIES],
)
def test_the_update_of_a_shrunk_model_is_right(tmp_path, family):
    # Transformers' defaults are a published model's. Fewer heads keep the test small.
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4 if family == "deepseek_v3" else 2}
    text = AutoConfig.for_model(family).get_text_config().to_dict() | heads
    text |= {"hidden_size": 256, "vocab_size": 200_000}
    real = write_model(tmp_path / "real", shrink(AutoConfig.for_model(**text)))
    recipe = rlhf.load_recipe("quickstart", [f"model.name={real}"])
    finding = run_job(lambda ranks: check_family(PartContext(recipe, tmp_path / "part"), ranks))
    assert finding.status == Status.OK, finding
