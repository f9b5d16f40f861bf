"""The examples in the README, the manual and the notebooks run."""

import operator
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import jaxanalog as ja

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = {
    page: page.read_text("utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
API = ROOT / "docs/reference/api"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(PAGES[p])], ids=lambda p: p.name
)
def test_examples_run(page):
    exec(compile("\n".join(EXAMPLE.findall(PAGES[page])), page.name, "exec"), {})


def anchors(page):
    """Return the anchors of a page's headings."""
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page, path, anchor)
        for page, text in PAGES.items()
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text)
    ]
    assert len(links) > 100
    for page, path, anchor in links:
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor and target.parent != API:  # mkdocs makes the API's anchors, and checks them.
            assert anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_names_in_the_manual_exist():
    names = {n for text in PAGES.values() for n in re.findall(r"`ja\.([\w.]+\w)[`(]", text)}
    assert len(names) > 50
    for name in names:
        operator.attrgetter(name)(ja)


def test_the_api_pages_cover_every_export():
    pages = "".join(page.read_text("utf-8") for page in API.glob("*.md"))
    assert set(re.findall(r"::: jaxanalog\.(\w+)", pages)) == {*ja.__all__, "torch"}


def test_each_noise_setting_has_its_unit():
    kinds = [ja.IO, *(getattr(m, name) for m in (ja.devices, ja.memories) for name in m.__all__)]
    fields = {name for kind in kinds for name in getattr(kind, "__dataclass_fields__", ())}
    noises = {name for name in fields if re.search("(noise|variation|deviations?)$", name)}
    assert len(noises) > 20
    assert noises <= set(re.findall(r"`(\w+)`", PAGES[ROOT / "docs/reference/noise.md"]))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_stored_with_their_figures(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)


def test_the_first_notebook_runs():
    notebook = nbformat.read(NOTEBOOKS[0], as_version=4)
    NotebookClient(notebook, timeout=600, extra_arguments=["--log-level=ERROR"]).execute()
    assert any("image/png" in o.get("data", {}) for o in notebook.cells[-2].outputs)
