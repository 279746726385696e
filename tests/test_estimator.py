"""The scikit-learn estimator over episodes."""

import numpy as np
import pytest
from episode_task import FAILURES, simulate_episode
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from neophobe.estimator import EpisodeOutlierDetector


def test_estimator_works_in_a_cross_validated_pipeline():
    episodes = [*map(simulate_episode, range(30)), *(simulate_episode(99, failure) for failure in FAILURES)]
    labels = np.repeat([1, -1], [30, len(FAILURES)])
    drop_time = FunctionTransformer(lambda frames: [frame.drop("time") for frame in frames])
    pipeline = make_pipeline(drop_time, EpisodeOutlierDetector(false_reject_rate=0.05))
    assert cross_val_score(pipeline, episodes, labels, scoring="roc_auc", cv=StratifiedKFold(3)).min() == 1
    assert pipeline.fit(episodes[:30]).predict(episodes[29:]).tolist() == labels[29:].tolist()


def test_estimator_names_an_episode_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"Episode 1 has the shape \(9, 2\)"):
        EpisodeOutlierDetector().fit([np.ones((9, 3)), np.ones((9, 2))])


@pytest.mark.parametrize(("episode_count", "labels"), [(0, None), (3, None), (6, [-1] * 6)])
def test_estimator_rejects_too_few_good_episodes(episode_count, labels):
    with pytest.raises(ValueError, match="at least 5 good episodes"):
        EpisodeOutlierDetector().fit(np.ones((episode_count, 9, 3)), labels)
