"""What the label models share: labelled input, class means and calibrated probabilities."""

from numbers import Integral
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_scalar

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import ClassLabels, Dataset
from bayesmanifold.data.alignment import align_rows
from bayesmanifold.estimators.base import Estimator
from bayesmanifold.estimators.queries import format_prediction
from bayesmanifold.prediction.base import Moments
from bayesmanifold.results.calibration import Calibration
from bayesmanifold.results.result import Result


class Classifier(ClassifierMixin, Estimator):
    """A model that labels a row by a Gaussian process over the latent space.

    Parameters
    ----------
    cv : int or None
        The model is refitted without each of this many folds, until 1000 rows have been held out.
        Those rows calibrate its probabilities. None saves the time, and leaves them uncalibrated.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    """

    cv: int | None
    _side_inputs = ("y",)
    _allows_images = True

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit labelled rows, or images of shape (N, H, W) or (N, H, W, channels)."""
        if self.cv is not None:
            check_scalar(self.cv, "cv", Integral, min_val=2)
        return self._fit_dataset(self._read_training_data(X, y=y))

    def _set_fitted_attributes(self, result: Result) -> None:
        super()._set_fitted_attributes(result)
        self.classes_ = get_class_labels(result.dataset).classes.copy()

    @property
    def _calibration(self) -> Calibration:
        return cast(Calibration, self._fit.calibration)

    def _classify(self, X: Any, return_std: bool = False) -> Moments:
        values = self._read_rows(self._open_rows(X)).values
        return self._fit.user_predictor.classify(values, return_variance=return_std)

    def decision_function(self, X: Any, return_std: bool = False) -> Any:
        """Return the Gaussian process's mean for each class: near 1 for a row's own, or else -1.

        With two classes only the second's is returned. The deviation is that of a new row's
        label about the mean: it includes the noise, and any excess that held-out rows showed.
        """
        mean, variance = self._classify(X, return_std)
        variance = np.broadcast_to(variance + self._calibration.extra_variance, mean.shape)
        shown = 1 if mean.shape[1] == 2 else slice(None)
        return format_prediction(Moments(mean[:, shown], variance[:, shown]), return_std)

    def predict(self, X: Any) -> Any:
        """Return the class with the largest mean."""
        codes = self._classify(X).mean.argmax(axis=1)
        return get_class_labels(self._fit.dataset).classes[codes]

    def predict_proba(self, X: Any) -> Array:
        """Return each class's probability, calibrated on rows that the model had not seen."""
        return np.exp(self._calibration.log_probabilities(self._classify(X).mean))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy. Labelled `y` and `sample_weight` are aligned with X's rows."""
        container = self._open_rows(X)
        y, weights = align_rows(self._read_rows(container), y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(container), sample_weight=weights))


def get_class_labels(dataset: Dataset) -> ClassLabels:
    return cast(ClassLabels, dataset.class_labels)
