"""The six image sets, split by the protocol of Zhou and Wu (2021), and the baselines for them."""

from functools import cache

import numpy as np
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

FACE_SETS, LARGE_SETS = ("yale", "att"), ("usps", "mnist", "smiles", "fer")
REPEATS = 5


@cache
def load_distinct_images(data_directory, name):
    archive = np.load(data_directory / f"{name}.npz")
    X, y = archive["X"], archive["y"]
    first = np.sort(
        list({image.tobytes(): i for i, image in reversed(list(enumerate(X)))}.values())
    )
    return X[first], y[first]


def load_protocol_split(data_directory, name, repeat):
    """Return training images and labels, then test ones."""
    X, y = load_distinct_images(data_directory, name)
    order = np.random.default_rng(repeat).permutation(len(X))
    train, test = order[:5000], order[5000:10_000]
    if name in FACE_SETS:
        train = np.concatenate([order[y[order] == person][:5] for person in np.unique(y)])
        test = np.setdiff1d(order, train)
    return X[train], y[train], X[test], y[test]


def flatten_images(images):
    return images.reshape(len(images), -1) / 255


def fit_tuned_svm(X, y):
    """Return an RBF SVM on up to 100 principal components, tuned by five-fold cross-validation."""
    pca = PCA(min(100, len(X) - 1), random_state=0).fit(X)
    gamma = np.array([0.25, 1, 2]) / pca.explained_variance_.sum()
    search = GridSearchCV(SVC(), {"C": [1, 10, 100], "gamma": gamma}, n_jobs=-1)
    return make_pipeline(pca, search.fit(pca.transform(X), y).best_estimator_)


def fit_tuned_lda(X, y):
    """Return shrinkage LDA on the same components, tuned the same way."""
    pca = PCA(min(100, len(X) - 1), random_state=0).fit(X)
    grid = {"shrinkage": ["auto", 0.01, 0.03, 0.1, 0.3, 0.6]}
    search = GridSearchCV(
        LinearDiscriminantAnalysis(solver="lsqr"), grid, cv=min(5, np.bincount(y).min())
    )
    return make_pipeline(pca, search.fit(pca.transform(X), y).best_estimator_)


def compute_calibration_error(probabilities, y, bins=15):
    """Return the expected calibration error of the most probable class, in bins of equal width."""
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    differences = np.bincount(
        np.minimum(confidence * bins, bins - 1).astype(int), is_correct - confidence
    )
    return np.abs(differences).sum() / len(y)
