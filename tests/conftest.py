import gc
import os
import shutil

import tests.startup.sitecustomize  # noqa: F401

# OpenMP's threads spin while they wait for each other. Beside another worker's tests, that makes
# a test on two threads many times slower. It must be set before torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import tokenrail
from tests.frames import with_room_for_calls
from tests.support import ROOT, SMOL, save_checkpoint, tiny_model, with_python_path
from tests.windows import lock_open_files
from tokenrail.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # A test that filters out most of its examples checks next to nothing, and must fail.
    suppress_health_check=set(HealthCheck) - {HealthCheck.filter_too_much},
)
settings.load_profile("seeded")

os.environ |= with_python_path(ROOT / "tests" / "startup")
# pytest collects, sets up and runs each test through this function.
with_room_for_calls(pytest.CallInfo.from_call.__func__)


def pytest_collection_finish():
    """Hide what the imports have made from the garbage collector, as it stays to the end."""
    gc.freeze()


@pytest.fixture(autouse=True)
def open_files_are_locked(request):
    """Hold the parts that replace and remove files to Windows' rule."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name in ("batch", "review", "tuning"):
            lock_open_files(patch)
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return tokenrail.load_tokenizer(SMOL)


@pytest.fixture(scope="session")
def smol():
    return tokenrail.LLM(SMOL, backend="cpu")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_checkpoint(tiny_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return tokenrail.LLM(tiny_folder)


@pytest.fixture
def two_threads():
    """`make test` gives each worker one, and the kernels must be tested with more."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cli():
    def run(*arguments, **options):
        return CliRunner().invoke(
            main, list(map(str, arguments)), catch_exceptions=False, **options
        )

    return run


@pytest.fixture(scope="module")
def page():
    """A browser's page. A module's tests share it, as a new one is slow to start.

    It ends with the module, as Playwright's event loop would be in other tests' way.
    """
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        yield browser.new_page(viewport={"width": 1100, "height": 700}, has_touch=True)


@pytest.fixture(scope="session")
def family_folders(tmp_path_factory):
    from tests.tokenizer.families import make_folders

    return make_folders(tmp_path_factory.mktemp("families"))
