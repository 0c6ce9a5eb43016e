"""The example plugins, installed by pip once, and packages that a test makes up."""

import sys

import pytest

from tests.support import ROOT, run_python
from tokenrail.registry.plugins import installed


@pytest.fixture(scope="session")
def example_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    packages = [ROOT / "plugins" / name for name in ("example", "tiktoken")]
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    run_python("-m", "pip", "install", *options, *packages)
    return site


@pytest.fixture
def add_site(monkeypatch):
    """Put a folder of packages on this process's path, for one test."""

    def add(site):
        monkeypatch.syspath_prepend(site)
        installed.cache_clear()

    yield add
    installed.cache_clear()


@pytest.fixture
def example_plugins(add_site, example_site):
    add_site(example_site)


@pytest.fixture
def add_plugin(add_site, tmp_path, monkeypatch):
    """Install a package of one module. Its source may use `hookimpl`."""

    def add(name, source):
        site = tmp_path / f"site-{name}"
        info = site / f"{name}-1.dist-info"
        info.mkdir(parents=True)
        (site / f"{name}.py").write_text(f"from tokenrail import hookimpl\n{source}")
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[tokenrail]\nplugin = {name}\n")
        monkeypatch.delitem(sys.modules, name, raising=False)
        add_site(site)

    return add
