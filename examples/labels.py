"""Classify scikit-learn's handwritten digits, and check the calibration of the probabilities."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import bayesmanifold as bm

digits = load_digits()
X, X_test, y, y_test = train_test_split(
    digits.images, digits.target, train_size=300, random_state=0
)

fit = bm.MultiKernelGPLVM(scales=(1, 2)).fit(X, y)
confidence = fit.predict_proba(X_test).max(axis=1).mean()
print(f"Test accuracy {fit.score(X_test, y_test):.1%}; mean confidence {confidence:.1%}")

figure, axes = plt.subplots(1, 3, figsize=(15, 5.5), layout="constrained")
bm.plot_latent(fit, ax=axes[0])
bm.plot_kernel_weights(fit, ax=axes[1])
bm.plot_reliability(fit, X_test, y_test, ax=axes[2])
figure.savefig("labels.png", dpi=120)
bm.plot_projections(fit)[0, 0].figure.savefig("projections.png", dpi=120)
