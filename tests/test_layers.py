"""No module imports from a higher layer, and imports have no cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import bayesmanifold

LAYERS = [
    ["backend"],
    ["data", "datasets", "geometry"],
    ["linear", "priors"],
    ["gp", "observations"],
    ["latent"],
    ["models"],
    ["inference"],
    ["prediction"],
    ["results"],
    ["curves", "io"],
    ["estimators", "plots"],
    ["__init__"],
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
PACKAGE_DIRECTORY = Path(bayesmanifold.__file__).parent
MODULES = {
    path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts: path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def list_imported_modules(path):
    """Include imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                root, *parts = (prefix + alias.name).split(".")
                if root == "bayesmanifold":
                    candidates = tuple(parts), tuple(parts[:-1]), (*parts[:-1], "__init__")
                    yield next(module for module in candidates if module in MODULES)


IMPORTS = {module: set(list_imported_modules(path)) for module, path in MODULES.items()}


def test_modules_do_not_import_higher_layers():
    upward = [
        (module, target)
        for module, targets in IMPORTS.items()
        for target in targets
        if target[0] != module[0] and LAYER_INDICES[target[0]] >= LAYER_INDICES[module[0]]
    ]
    assert upward == []


def test_imports_have_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(MODULES)
