"""The examples, and the code in the README and the manual, run unmodified."""

import doctest
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import bayesmanifold as bm

ROOT = Path(__file__).parents[1]
SLOW_EXAMPLES = {"own_model", "posterior", "saddle"}
PAGES = {
    path.stem: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW_EXAMPLES))
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_example_prints_result_and_saves_figure(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    assert Path(f"{script.stem}.png").stat().st_size > 10_000


@pytest.mark.parametrize("page", PAGES)
def test_page_code_runs_without_warnings(page):
    namespace = {}
    exec("\n".join(PAGES[page]), namespace)
    assert namespace["bm"] is bm


def test_api_reference_lists_every_estimator():
    listed = (ROOT / "docs/api.md").read_text(encoding="utf-8").split()
    estimators = [name for name in bm.__all__ if hasattr(getattr(bm, name), "fit")]
    assert [name for name in estimators if f"bayesmanifold.{name}" not in listed] == []


@pytest.mark.parametrize("name", [name for name in bm.__all__ if hasattr(getattr(bm, name), "fit")])
def test_estimator_docstring_has_a_passing_example(name):
    test = doctest.DocTestParser().get_doctest(getattr(bm, name).__doc__, {}, name, None, None)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted
    assert not result.failed
