import os
import time

import joblib
import pytest
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV

import autoscaler.integrations.joblib  # noqa: F401


def test_a_grid_search_survives_a_candidate_that_outgrows_its_worker(processes):
    class Model(BaseEstimator):
        def __init__(self, megabytes=0):
            self.megabytes = megabytes

        def fit(self, features, targets=None):
            self.held_ = b"x" * (self.megabytes << 20)
            while self.megabytes > int(os.environ["AUTOSCALER_MEMORY_MB"]):  # A watched limit kills a moment later.
                time.sleep(1)
            return self

        def score(self, features, targets=None):
            return len(self.held_) >> 20

    search = GridSearchCV(Model(), {"megabytes": [1, 320]}, cv=2, refit=False, error_score="raise")
    with joblib.parallel_config(backend="autoscaler", n_jobs=2, memory=300, memory_growth="restart"):
        search.fit([[number] for number in range(4)])
    assert list(search.cv_results_["mean_test_score"]) == [1, 320]
    assert not processes.all()


def test_an_error_stops_the_other_calls_and_the_same_parallel_works_again(processes):
    with joblib.Parallel(n_jobs=2, backend="autoscaler", batch_size=1) as parallel:
        with pytest.raises(ValueError, match="non-negative"):
            parallel(joblib.delayed(time.sleep)(each) for each in (600, -1, 600))
        assert parallel(joblib.delayed(abs)(-each) for each in range(20)) == list(range(20))
    assert not processes.all()
