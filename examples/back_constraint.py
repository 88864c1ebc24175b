"""Learn the embedding as a smooth function of the rows, and apply it directly to new rows."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import bayesmanifold as bm

X, digits = load_digits(n_class=4, return_X_y=True)
fit = bm.GPLVM(back_constraint="kernel").fit(X[:500:2])
test_latent, test_digits = fit.transform(X[1:500:2]), digits[1:500:2]
classifier = KNeighborsClassifier(1).fit(fit.embedding_, digits[:500:2])
print(f"Nearest-neighbor test accuracy: {classifier.score(test_latent, test_digits):.0%}")

figure, ax = plt.subplots(figsize=(7.5, 6), layout="constrained")
ax.scatter(*test_latent.T, marker="+", s=14, linewidths=0.6, color="black", zorder=4)
bm.plot_latent(fit, color=digits[:500:2], ax=ax).set_title("training images; test images as +")
figure.savefig("back_constraint.png", dpi=120)
