"""Steps that are each one native call, longer than a look."""

from sklearn.datasets import make_classification
from sklearn.svm import SVC

for seed in range(10):
    x, y = make_classification(9_500, 40, flip_y=0.2, random_state=seed)
    print(seed, SVC().fit(x, y).n_support_)
