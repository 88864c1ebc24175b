"""Convert any container, and every per-row side input, to one validated `Dataset`."""

from bayesmanifold.data.classes import ClassLabels
from bayesmanifold.data.containers import Container, open_container
from bayesmanifold.data.dataset import Dataset, ViewLayout
from bayesmanifold.data.out_of_core import OutOfCoreDataset, read_out_of_core_dataset
from bayesmanifold.data.reading import read_dataset, read_training_dataset
from bayesmanifold.data.times import Times
from bayesmanifold.data.validation import check_components

__all__ = [
    "ClassLabels",
    "Container",
    "Dataset",
    "OutOfCoreDataset",
    "Times",
    "ViewLayout",
    "check_components",
    "open_container",
    "read_dataset",
    "read_out_of_core_dataset",
    "read_training_dataset",
]
