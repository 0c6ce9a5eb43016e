"""Compiled kernels, in installs that are new, upgraded or read-only."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
KERNEL = """
from tokenrail.jit import entry_point
from part import number

@entry_point
def kernel():
    return number()

print(kernel())
"""


def run(*command, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in CACHE_VARIABLES} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def test_only_a_first_run_or_an_upgrade_compiles_and_it_says_so(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    seen = []
    for number in (1, 1, 22):
        source = f"import numba\nnumber = numba.njit(lambda: {number})\n"
        (tmp_path / "part.py").write_text(source)
        printed, said = run(sys.executable, tmp_path / "kernel.py")
        seen.append((printed, "compiling its kernels" in said))
    assert seen == [("1", True), ("1", False), ("22", True)]


def test_a_read_only_install_with_no_home(tmp_path):
    # Root ignores file modes unless it gives up that capability.
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if os.getuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere, and there is no setpriv")
    site = tmp_path / "site"
    shutil.copytree(
        ROOT / "src" / "tokenrail", site / "tokenrail", ignore=shutil.ignore_patterns("__pycache__")
    )
    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    try:
        printed, said = run(
            *drop * (os.getuid() == 0),
            *(sys.executable, "-m", "tokenrail", "check", "--regex", "a+", "aa"),
            HOME=str(site),
            PYTHONPATH=str(site),
        )
    finally:
        subprocess.run(["chmod", "-R", "u+w", site], check=True)
    assert "The text is valid" in printed and "Set NUMBA_CACHE_DIR" in said
