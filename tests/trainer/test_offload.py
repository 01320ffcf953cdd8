import pytest
import torch

from rlhf.methods.rl.learner import RLLearner
from rlhf.trainer.offload import offload, reload
from rlhf.trainer.weights import PolicyWeights
from tests.support.device_memory import bytes_on_device
from tests.support.models import weights_of
from tests.support.runs import live_settings, merge, train

pytestmark = pytest.mark.integration


def elements(model, trained=False):
    parameters = (each for each in model.network.parameters() if each.requires_grad or not trained)
    return sum(getattr(each, "ds_numel", each.numel()) for each in parameters)


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"zero_stage": 3}},
        *({"model": {"lora": {"rank": 2}}, "train": {"zero_stage": stage}} for stage in (0, 3)),
        *({"train": {"zero_stage": stage}, "model": {"dtype": "bfloat16"}} for stage in (0, 1, 2, 3)),
    ],
)
def test_models_that_leave_the_device_between_steps_train_as_if_they_had_stayed(tiny, tmp_path, monkeypatch, sections):
    steps = []

    class OffloadingLearner(RLLearner):
        def learn(self, step, samples):
            policy, *others = (m.shard for m in (self.models.policy, self.models.reference, self.models.critic) if m)
            weights = PolicyWeights(policy, None)
            before = {name: tensor.clone() for name, tensor in weights.named_weights()}
            offloaded = offload([policy, *others], keep=policy)
            assert bytes_on_device(policy) == pytest.approx(elements(policy) * policy.dtype.itemsize, abs=1024)
            assert max(map(bytes_on_device, others), default=0) < 1024
            torch.testing.assert_close(dict(weights.named_weights()), before, rtol=0, atol=0)

            offloaded += offload([policy, *others])
            assert bytes_on_device(policy) < 1024
            copies = [copy for _, copies in offloaded if isinstance(copies, list) for copy in copies]
            blocks = {copy.untyped_storage().data_ptr(): copy.untyped_storage().nbytes() for copy in copies}
            assert set(blocks.values()) == {1024} and 0 <= sum(blocks.values()) - sum(map(len, copies)) < 2048
            # The host holds weights, float32 master weights and AdamW's two moments, and no gradient.
            needed = sum(elements(m) * m.dtype.itemsize + 12 * elements(m, trained=True) for m in [policy, *others])
            assert sum(map(len, copies)) < needed + 4096
            reload(offloaded)
            steps.append(step)
            return super().learn(step, samples)

    monkeypatch.setattr("rlhf.trainer.offload.CHUNK_BYTES", 1024)
    settings = merge(
        live_settings(tiny(), tmp_path, algorithm={"name": "ppo", "kl_coef": 0.1}, train={"steps": 3}), sections
    )
    train(settings)
    monkeypatch.setattr("rlhf.assembly.RLLearner", OffloadingLearner)
    train(merge(settings, {"output_dir": str(tmp_path / "offloaded")}))
    assert steps == [1, 2, 3]
    assert weights_of(tmp_path / "run/model").equal(weights_of(tmp_path / "offloaded/model"))
