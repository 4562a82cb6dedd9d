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
    assert set(distribution.packages) == expected


def test_a_launchs_wheel_holds_every_module_and_no_bytecode(tmp_path):
    names = set(zipfile.ZipFile(bundle.write_wheel(tmp_path)).namelist())
    wanted = {f"skerry/{it}" for kind in ("*.py", "*.html", "*.sh") for it in source_files(kind)}
    assert wanted <= names and not any(name.endswith(".pyc") for name in names)


def test_the_docs_name_modules_that_exist():
    modules = [*source_files("*.py"), *ROOT.glob("test*/**/*.py")]
    text = (ROOT / "CONTRIBUTING.md").read_text() + (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert named and [it for it in named if not any(path.match(it) for path in modules)] == []
