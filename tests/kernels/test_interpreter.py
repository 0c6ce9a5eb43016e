"""Run the kernels' tests in Triton's interpreter, all in one process."""

from pathlib import Path

from tests.support import run_in_the_interpreter


def test_the_kernels_pass_in_the_interpreter():
    selection = "test_attention.py or test_layers.py or cuda-cpu"
    run_in_the_interpreter(Path(__file__).parent, selection)
