import json
import subprocess
import sys

import pytest

from rlhf.config import dump_recipe
from tests.support.models import WORDS, weights_of, write_model
from tests.support.scoring import Server, eventually, recipe


@pytest.mark.slow
def test_a_run_whose_service_is_restarted_ends_with_the_same_weights(tmp_path):
    model = write_model(tmp_path / "model", words=[word.removeprefix("w") for word in WORDS])
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "7", "answer": 0.05}))

    def train(name, url):
        settings = recipe(
            {"verifier": "echo", "url": url},
            model={"name": str(model)},
            output_dir=name,
            rollout={"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 1},
            optimizer={"lr": 1e-3},
            train={"steps": 8},
        )
        (tmp_path / f"{name}.yaml").write_text(dump_recipe(settings))
        with (tmp_path / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", "rlhf", "train", f"{name}.yaml"]
            return subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)

    def has(file, text):
        assert trainer.poll() is None, (tmp_path / "disturbed.log").read_text()
        return (tmp_path / file).exists() and text in (tmp_path / file).read_text()

    with Server() as server:
        assert train("calm", server.url).wait(300) == 0, (tmp_path / "calm.log").read_text()
        trainer = train("disturbed", server.url)
        eventually(lambda: has("disturbed/metrics.jsonl", "\n"), 300)
        server.process.kill()
        eventually(lambda: has("disturbed.log", "trying"))
    with Server(server.port):
        assert trainer.wait(300) == 0
    calm, disturbed = (weights_of(tmp_path / name / "model") for name in ("calm", "disturbed"))
    assert calm.equal(disturbed) and not calm.equal(weights_of(model))
