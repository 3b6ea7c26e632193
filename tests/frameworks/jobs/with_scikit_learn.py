"""Takes the name of joblib's backend from BACKEND."""

import os

import common
import joblib
from sklearn import datasets, ensemble, model_selection, pipeline, preprocessing


def as_it_is(x):
    common.hazard()
    return x


common.seed()
steps = pipeline.make_pipeline(
    preprocessing.FunctionTransformer(as_it_is), ensemble.RandomForestClassifier(8, random_state=0)
)
grid = {"randomforestclassifier__max_depth": [2, 4, 6, 8, 10]}
with joblib.parallel_config(backend=os.environ.get("BACKEND", "loky"), max_nbytes=1000):
    search = model_selection.GridSearchCV(steps, grid, cv=3, n_jobs=2, error_score="raise")
    search.fit(*datasets.load_digits(return_X_y=True))
common.report(common.model(), search.cv_results_["mean_test_score"].tolist())
