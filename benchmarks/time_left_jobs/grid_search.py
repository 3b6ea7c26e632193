"""scikit-learn's grid search on two processes. Its candidates differ in cost."""

from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

x, y = make_classification(2400, 30, random_state=0)
grid = {"criterion": ["gini", "entropy"], "max_depth": [6, 12, None], "n_estimators": [40, 120]}
search = GridSearchCV(RandomForestClassifier(), grid, cv=5, n_jobs=2).fit(x, y)
print(search.best_params_)
