"""Sample pPCA's posterior for the wine data, check it, and compare numbers of components."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_wine

import bayesmanifold as bm

wine, cultivar = load_wine(return_X_y=True, as_frame=True)
wine = (wine - wine.mean()) / wine.std()

fit = bm.PPCA(n_components=2, inference="nuts", random_state=0).fit(wine)
print(fit.diagnose())
print(bm.compare({f"{q} components": bm.PPCA(q) for q in (1, 2, 4, 7, 10)}, wine).round(1))

figure, (left, right) = plt.subplots(1, 2, figsize=(14, 6), layout="constrained")
bm.plot_latent(fit, color=cultivar.rename("cultivar"), uncertainty=False, ax=left)
bm.plot_loadings(fit, ax=right)
figure.savefig("posterior.png", dpi=120)
