"""Classes for TRL's `environment_factory`, beside TRL's own trainer."""

import os
import pickle
from unittest import mock

import pytest

import rlhf
from rlhf.episodes.environments.classes import is_trl_style
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.errors import InputError, RunError
from tests.support import trl_classes
from tests.support.environments import Secret
from tests.support.trl_classes import Counter, call

MODULE = trl_classes.__name__
COUNTER = {"factory": f"{MODULE}:Counter"}
TARGETS = [{"function": f"{MODULE}:targets"}]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count."}]


@pytest.mark.parametrize("hint", [" Reach 3.", None])
def test_trls_trainer_shows_the_model_the_same_tokens_and_resets_with_the_same_row(table, qwen, tmp_path, hint):
    import trl
    from datasets import Dataset

    seen = {}

    class Watched(trl.GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            seen.update(tokens=super()._tokenize_prompts(prompts)[0][0], row=self.environments[0].row)
            raise InterruptedError

    with mock.patch.dict(os.environ, TRL_EXPERIMENTAL_SILENCE="1"), pytest.raises(InterruptedError):
        config = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", disable_tqdm=True)
        rows = Dataset.from_list([{"prompt": CHAT, "answer": 3, "hint": hint}])
        Watched(qwen, args=config, train_dataset=rows, environment_factory=Counter).train()
    game = table(COUNTER, rewards=TARGETS)
    [sample] = game.episodes(content=CHAT, reference=3, hint=hint)
    assert sample.prompt.token_ids.tolist() == seen["tokens"] and sample.environment.instance.row == seen["row"]
    assert [tool["function"]["name"] for tool in game.runner.chat.tools] == ["look", "step"]


@pytest.mark.parametrize("factory", ["Counter", "make_counter"])
def test_methods_are_tools_and_get_reward_is_added(table, factory):
    turns = call("step", by=3), call("look"), call("get_reward"), call("step", by="far")
    [sample] = table({"factory": f"{MODULE}:{factory}"}).episodes(*turns, reference=3)
    replies = [message["content"] for message in sample.messages[1::2]]
    assert replies[:2] == ["3", "It is 3."] and all(reply.startswith("Error") for reply in replies[2:])
    assert sample.environment_reward == 1


def test_a_mapping_of_factories_is_chosen_from_by_column(table):
    game = table({"factory": f"{MODULE}:BOTH"})
    [sample] = game.episodes(call("wave"), environment="greeter", name="Ada", unread=1)
    shown = game.runner.chat.tokenizer.decode(sample.prompt.token_ids)
    assert "Play. Greet Ada." in shown and "wave" in shown and "look" not in shown
    assert (sample.messages[1]["content"], sample.environment_reward) == ("waved", 0.25)
    with pytest.raises(InputError, match="has only"):
        game.episodes(environment="other")


def test_reward_functions_get_the_instances_which_are_used_again_only_after_that(table):
    game, before = table(COUNTER, rewards=TARGETS), Counter.made - 1
    first, second = game.episodes(members=2, reference=1), game.episodes(members=2, reference=2, groups=(1,))
    failed = game.episodes(reference="no number")
    draws = [sample.environment.instance.drawn for sample in first + second]
    assert draws[0] == draws[1] != draws[2] == draws[3]
    with Scorer(game.recipe) as scorer:
        scorer.finish(first + second + failed, 1)
    assert [sample.reward for sample in first + second + failed] == [10, 10, 20, 20, None]
    game.episodes(members=4, reference=1)
    assert Counter.made - before == 5


def test_an_episode_that_is_dropped_unscored_gives_its_instance_back(table):
    game = table(COUNTER, rewards=TARGETS)
    samples = game.episodes(members=4, reference=1)
    made = Counter.made
    with Scorer(game.recipe) as scorer:
        scorer.start(samples[0])
        scorer.finish(samples[1:2], 1)
        del samples
        game.episodes(members=4, reference=1)
    assert Counter.made == made


def test_an_episode_is_scored_the_same_again_after_its_instance_has_played_another(table):
    game = table(COUNTER, rewards=TARGETS)
    [first], [failed] = game.episodes(reference=1), game.episodes(reference="no number")
    with Scorer(game.recipe) as scorer:
        scorer.finish([first, failed], 1)
        [second] = game.episodes(reference=2)
        scorer.finish([first, second, failed], 1)
    assert [sample.reward for sample in (first, second, failed)] == [10, 20, None]
    assert failed.failure == "outage" and "ValueError" in failed.details["environment"]


@pytest.mark.integration
def test_an_instance_that_may_still_be_busy_is_not_used_again(table):
    game, before = table(COUNTER | {"timeout": 0.5}), Counter.made
    game.episodes(call("step", by=1, seconds=1), reference=1)
    game.episodes(reference=1)
    assert Counter.made == before + 1


def test_what_cannot_come_from_another_rank_is_named_when_it_is_read(table):
    game = table(COUNTER, rewards=[{"function": f"{MODULE}:locked"}])
    [sample] = pickle.loads(pickle.dumps(game.episodes(call("step", by=2), reference=2)))
    copy = sample.environment.instance
    assert isinstance(copy, Counter) and copy.get_reward() == 1 and not hasattr(copy, "other")
    with Scorer(game.recipe) as scorer, pytest.raises(RunError, match=r"`lock` .* cannot be pickled"):
        scorer.finish([sample], 1)


@pytest.mark.parametrize(("name", "cause"), [("Unrewarded", "`rewards` is empty"), ("Undocumented", "helper needs")])
def test_refusals(table, name, cause):
    with pytest.raises(InputError, match=cause):
        table({"factory": f"{MODULE}:{name}"}, rewards=[])


def test_our_own_classes_are_not_taken_for_trls():
    class Thorough:
        def reset(self, prompt, **_):
            pass

        def step(self, message: str):
            """Ends.

            Args:
                message: The turn.
            """
            return rlhf.Reply(done=True)

    assert is_trl_style(Counter) and not is_trl_style(Secret) and not is_trl_style(Thorough)
