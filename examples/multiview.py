"""Find the shared and private components of two views, and predict one view from the other."""

import matplotlib.pyplot as plt
import numpy as np

import bayesmanifold as bm

(rna, protein), truth = bm.datasets.make_views(200, random_state=0)
# The last 40 rows have no protein.
measured = np.where(np.arange(200)[:, None] < 160, protein, np.nan)
fit = bm.MultiViewGPLVM(n_components=5).fit({"RNA": rna, "protein": measured})
for name, active in zip(fit.views_, fit.active_, strict=True):
    print(f"{name} uses components {np.flatnonzero(active)}")
predicted = fit.impute({"RNA": rna[160:]})["protein"]

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
bm.plot_relevance(fit, ax=left)
right.axline((0, 0), slope=1, color="0.6")
right.scatter(protein[160:], predicted, s=10, color="#0072B2")
right.set(xlabel="held-out protein", ylabel="prediction from RNA")
figure.savefig("multiview.png", dpi=120)
