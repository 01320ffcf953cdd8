import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.reporting.health import HealthMonitor
from rlhf.trainer.schedule import schedule_factor, share_of_peak
from tests.support.samples import recipe

counts = st.integers(0, 50)


@given(st.sampled_from(["constant", "linear", "cosine"]), counts, counts, counts)
def test_the_share_is_positive_and_at_most_one_wherever_the_run_is_thought_to_end(schedule, done, warmup, updates):
    assert 0 < share_of_peak(schedule, done, warmup, updates) <= 1


@pytest.mark.integration
@given(st.sampled_from(["linear", "cosine"]), st.lists(st.booleans(), max_size=40))
def test_the_rate_falls_to_zero_whichever_updates_are_missed(schedule, applied):
    settings, applied, rates = recipe(optimizer={"schedule": schedule}), [*applied, True], []
    for index in (index for index, made in enumerate(applied) if made):
        rates.append(schedule_factor(settings, len(rates), len(applied) - index))
    assert rates[0] == 1 and rates == sorted(set(rates), reverse=True)
    assert rates[-1] == pytest.approx(share_of_peak(schedule, len(rates) - 1, 0, len(rates))), "as if none was missed"


def test_warm_up_steps_count_every_update_of_every_pass():
    sizes = {"updates_per_step": 2, "passes_per_step": 2}
    settings = recipe(optimizer={"schedule": "linear", "warmup_steps": 1}, train=sizes)
    assert [schedule_factor(settings, done, 8 - done) for done in range(8)] == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]
    assert [schedule_factor(settings, done, 2 - done) for done in range(2)] == [0.25, 0.5]  # a run that ends inside it


@pytest.mark.parametrize(
    ("critic", "warmup", "words"),
    [(4, 0, "never trains"), (2, 3, "never reaches"), (0, 5, "never reaches"), (2, 2, "")],
)
def test_a_warm_up_that_outlasts_the_run_is_reported_once(critic, warmup, words):
    health = HealthMonitor(
        recipe(algorithm={"name": "ppo", "critic_warmup_steps": critic}, optimizer={"warmup_steps": warmup})
    )
    assert [words in warning for warning in health.warnings({}, last_step=4)] == [True] * bool(words)
    assert not health.warnings({}, last_step=4)
