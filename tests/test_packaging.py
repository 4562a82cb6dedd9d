"""The wheels hold the whole source, and the docs name files that exist."""

import contextlib
import re
import zipfile

import setuptools

from skerry.deploy import bundle
from tests.support import ROOT

TOPS = "common", "syncer", "learner", "cli", "deploy"


def source_files(pattern):
    return [it.relative_to(ROOT) for top in TOPS for it in (ROOT / top).rglob(pattern)]


def test_setuptools_finds_every_package():
    distribution = setuptools.Distribution()
    with contextlib.chdir(ROOT):
        distribution.parse_config_files()
        distribution.set_defaults()
    expected = {".".join(("skerry", *it.parent.parts)) for it in source_files("*.py")}
    assert set(distribution.packages) == expected | {"skerry.syncer.monitoring.uplot"}


def test_a_launchs_wheel_holds_every_module_and_no_bytecode(tmp_path):
    names = set(zipfile.ZipFile(bundle.write_wheel(tmp_path)).namelist())
    wanted = {f"skerry/{it}" for kind in ("*.py", "*.html", "*.sh") for it in source_files(kind)}
    assert wanted <= names and not any(name.endswith(".pyc") for name in names)


def test_the_docs_name_modules_that_exist():
    modules = [*source_files("*.py"), *ROOT.glob("test*/**/*.py")]
    text = (ROOT / "CONTRIBUTING.md").read_text() + (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert named and [it for it in named if not any(path.match(it) for path in modules)] == []


def test_the_docs_link_to_pages_and_headings_that_exist():
    def headings(page):
        titles = re.findall(r"(?m)^#+ (.+)", page.read_text())
        return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in titles}

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, *link)
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 50
    for page, name, heading in links:
        target = page.parent / name if name else page
        assert target.exists() and (not heading or heading in headings(target)), (
            page,
            name,
            heading,
        )


def test_only_the_descriptions_know_the_tasks_names_and_only_two_boundaries_format_1():
    def files_with(pattern):
        return {
            it.name for it in source_files("*.py") if re.search(pattern, (ROOT / it).read_text())
        }

    assert files_with(r"\.task (==|!=|in \(|not in)|\[.task.\] ==") == set()
    assert files_with(r"format == 1") == {"run_dir.py", "registry.py"}
