"""Agent frameworks complete a tool loop of three steps. `make test-agents` runs this."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.server.stand_in import calling, thinking

QUESTION = "Double 3, three times."


def reply_to(prompt):
    """Each call takes the last one's result, so the answer needs the whole history."""
    results = re.findall(r"<\|im_start\|>tool\n(\d+)", prompt)
    if len(results) == 3 == prompt.count("<tool_call>") and QUESTION in prompt:
        return thinking("That is all.") + f"It is {results[-1]}."
    number = [3, *results][-1]
    return thinking(f"Step {len(results) + 1}.") + calling("double", f'{{"number": {number}}}')


@pytest.mark.parametrize(("script", "loops"), [("agent_loops.py", 16), ("agent_loops.mjs", 6)])
def test_each_framework_on_each_api_streamed_and_not(script, loops, stand_in):
    stand_in.wish, folder = reply_to, Path(os.environ["AGENTS"])
    # Node looks for packages beside the script.
    copy = shutil.copy(Path(__file__).with_name(script), folder)
    program = "node" if script.endswith(".mjs") else folder / "bin" / "python"
    done = subprocess.run([program, copy, stand_in.url, QUESTION], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    wrong = [each for each in found if (each["calls"], each["answer"]) != ([3, 6, 12], "It is 24.")]
    assert len(found) == loops and not wrong, done.stderr[-3000:]
