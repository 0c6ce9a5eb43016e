"""The panel kernels on three emulated Arm processors. `make test-arm` runs this."""

import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.weights.gguf_files import decoded, encoded
from tests.weights.panels import assert_close, random_blocks, random_rows
from tokenrail.kernels.cpu.formats import FORMATS, PANEL
from tokenrail.weights.stored import FLOAT_TYPES

pytestmark = pytest.mark.timeout(1800)

INPUTS = 512
KINDS = [*FORMATS, *FLOAT_TYPES]
# qemu's processors, and the dot products that each has. Signed pointers are slow to emulate.
PROCESSORS = {
    "cortex-a72": ["portable"],
    "neoverse-n1": ["arm", "portable"],
    "max,pauth=off": ["arm_i8mm", "arm", "portable"],
}


@functools.cache
def case(kind):
    """A panel as GGUF has it, its weights, and rows that 8 bits hold exactly."""
    if kind in FORMATS:
        data, weights = random_blocks(kind, PANEL, INPUTS)
    else:
        data = encoded(random_blocks("Q8_0", PANEL, INPUTS)[1], kind).view(np.uint8)
        weights = decoded(data, kind)
    codes, scales = random_rows(weights, 11)
    return data, weights, (codes * scales[..., None]).reshape(-1, INPUTS).astype("f4")


@pytest.fixture(scope="module")
def results_on(tmp_path_factory):
    root, folder = Path(os.environ["ARM_ROOT"]).resolve(), tmp_path_factory.mktemp("arm")
    cases = {f"{kind} data": case(kind)[0] for kind in KINDS}
    cases |= {f"{kind} rows": case(kind)[2] for kind in KINDS}
    np.savez(folder / "cases.npz", kinds=KINDS, **cases)
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONHOME": root / "usr",
        "PYTHONPATH": root / "packages",
        "NUMBA_CACHE_DIR": root / "numba",
        "OPENBLAS_NUM_THREADS": "1",
    }

    @functools.cache
    def run(processor):
        python = ["qemu-aarch64", "-L", root, "-cpu", processor, root / "usr/bin/python3"]
        script, results = Path(__file__).with_name("emulated.py"), folder / f"{processor}.npz"
        subprocess.run(
            [*python, script, folder / "cases.npz", results], env=environment, check=True
        )
        return dict(np.load(results))

    return run


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_processor_s_dot_products_are_found(processor, results_on):
    assert results_on(processor)["available"].tolist() == PROCESSORS[processor]


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_product_is_right_and_has_the_bits_of_the_portable_one(kind, processor, results_on):
    _, weights, rows = case(kind)
    together = results_on(processor)[f"{kind} together"]
    assert_close(together, rows, weights)
    np.testing.assert_array_equal(together, results_on(processor)[f"{kind} alone"])
    np.testing.assert_array_equal(together, results_on("cortex-a72")[f"{kind} together"])
