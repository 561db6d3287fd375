"""What the manual links to and names exists, and so does what the source points to in it."""

import pkgutil
import re

import pytest

from support import markdown
from support.markdown import FOLDERS, PAGES, ROOT, look_up_script

INTERNALS = ("docs/architecture.md", "docs/kernels.md", "docs/extending.md")
LLAMA_CPP_FLAGS = {"--kl-divergence"}


@pytest.fixture(scope="module")
def source():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    code = [path for path in paths if path.suffix in (".py", ".h", ".cpp", ".sh", "")]
    code += [ROOT / "CMakeLists.txt", ROOT / "Makefile"]
    return "\n".join(path.read_text() for path in code if path.name != "test_references.py")


def assert_leads_somewhere(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    assert target.exists(), link
    assert not anchor or anchor in markdown.anchors(target.read_text()), link


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_paths_lead_somewhere(page):
    text = (ROOT / page).read_text()
    for link in markdown.links(text):
        if "://" not in link:
            assert_leads_somewhere(link, ROOT / page)
    for span in markdown.code_spans(text):
        look_up_script(span.split())


def test_no_merge_is_left_unfinished(source):
    pages = [(ROOT / page).read_text() for page in (*PAGES, "CHANGELOG.md")]
    assert not re.findall(r"^[<>]{7} .*", "\n".join([source, *pages]), re.M)


@pytest.mark.parametrize("page", PAGES)
def test_names_exist(page, source):
    """Public names import. Flags, variables and the names of internals are words of the source."""
    spans = markdown.code_spans((ROOT / page).read_text())
    for span in spans:
        if found := re.match(r"fxlathe(\.(?!json|safetensors)\w+)+", span):
            pkgutil.resolve_name(found[0])
    words = set(re.findall(r"(?<!\S)--[a-z][\w-]*|FXLATHE_(?!NAME)[A-Z_]+", " ".join(spans)))
    if page in INTERNALS:
        names = (span for span in spans if re.fullmatch(r"[\w.]+", span))
        words |= {word for name in names for word in name.split(".") if "NAME" not in word}
    words -= LLAMA_CPP_FLAGS
    assert [word for word in sorted(words) if not re.search(rf"{word}\b", source)] == []


def test_the_source_points_to_pages_that_exist(source):
    links = re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", source)
    assert links
    for link in links:
        assert_leads_somewhere(link, ROOT / "README.md")


@pytest.mark.parametrize(
    ("page", "pattern"), [("README.md", "docs/*.md"), ("docs/start.md", "examples/*.py")]
)
def test_every_page_and_example_is_listed(page, pattern):
    links = markdown.links((ROOT / page).read_text())
    assert set(ROOT.glob(pattern)) <= {((ROOT / page).parent / link).resolve() for link in links}
