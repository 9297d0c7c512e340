import pytest

import covey


@pytest.mark.parametrize(
    "password", ["marker%zz", "mark@marker", "marker/x", "marker?x", "mark#er"]
)
def test_a_password_that_would_be_misread_is_refused_and_not_shown(password):
    with pytest.raises(covey.ConfigError, match="In a password, escape") as refusal:
        covey.Runtime(journal=f"postgresql://user:{password}@127.0.0.1/db")

    assert "mark" not in str(refusal.value)


def test_a_cluster_needs_a_journal_that_its_workers_can_reach():
    with pytest.raises(covey.ConfigError, match="engine: needs a journal that all workers"):
        covey.Runtime(engine="temporal://127.0.0.1:7233")
