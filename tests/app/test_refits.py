"""The daemon trains when there is something to learn, and only then."""

import pytest

from hpcpower.sandbox.history import synthetic_history
from support.virtual import START_S, Virtual

DAY_S = 86400


@pytest.mark.parametrize(("name", "later_s"), [("default", 2 * DAY_S), ("int+xg", 0)])
def test_an_old_history_is_trained_on_once(tmp_path, name, later_s):
    site = Virtual(tmp_path, model={"name": name})
    *jobs, last = sorted(synthetic_history(400, START_S - 30 * DAY_S), key=lambda job: job.end_s)
    site.core.store.jobs.add_finished([*jobs, last._replace(label=None)])
    site.live.reload()
    site.live.train_if_due()
    first = site.core.engine.learner.predictor.model
    site.now_s += later_s
    site.live.train_if_due()
    assert first is not None
    assert site.core.engine.learner.predictor.model is first
