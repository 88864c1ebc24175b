"""Fit principal curves to a quintic, a circle and a spiral, with 90% bands."""

import matplotlib.pyplot as plt
from scipy.stats import spearmanr

import bayesmanifold as bm

cases = {
    "quintic": (bm.datasets.make_quintic, bm.PrincipalCurve(inference="advi", random_state=0)),
    "circle": (bm.datasets.make_circle, bm.PrincipalCurve(closed=True, origin=[1, 0])),
    "spiral": (bm.datasets.make_spiral, bm.PrincipalCurve(origin=[0, 0])),
}
figure, axes = plt.subplots(1, 3, figsize=(14, 4.8), layout="constrained")
for ax, (name, (make_dataset, curve)) in zip(axes, cases.items(), strict=True):
    X, truth = make_dataset(random_state=0)
    arc_length = curve.fit_transform(X)
    print(f"{name}: rank correlation with the truth {abs(spearmanr(arc_length, truth)[0]):.3f}")
    bm.plot_curve(curve, ax=ax).set_title(name)
figure.savefig("curves.png", dpi=120)
