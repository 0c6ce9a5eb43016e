"""Agent frameworks and coding agents complete a tool loop. `make test-agents` runs this."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.server.stand_in import calling, serving_stand_in, thinking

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


@pytest.fixture(scope="module")
def roomy_stand_in():
    """A coding agent's own prompt has over 10,000 tokens."""
    with serving_stand_in(context=32_768) as model:
        yield model


def ask_coding_agent(stand_in, folder, call, program, *options, **settings):
    """Have the program make `call` to read a note, and return its answer."""

    def wish(prompt):
        read = re.search(r"code is (\d+)", prompt)
        return thinking("Done.") + f"It is {read[1]}." if read else thinking("Look.") + call

    stand_in.wish = wish
    (folder / "note.txt").write_text("The code is 4711.")
    # Whatever it would send to its makers goes to our server, which refuses it.
    settings |= {"HTTPS_PROXY": stand_in.url, "NO_PROXY": "127.0.0.1"}
    program = Path(os.environ["AGENTS"], "node_modules", ".bin", program).absolute()
    done = subprocess.run(
        [program, *options, "--model", "m", "What is the code?"],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), **settings},
        input="",
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def test_codex_cli(roomy_stand_in, tmp_path):
    answer = ask_coding_agent(
        roomy_stand_in,
        tmp_path,
        calling("exec_command", '{"cmd": "cat note.txt"}'),
        *("codex", "exec", "--skip-git-repo-check", "-c", "analytics.enabled=false"),
        *("-c", "model_provider=tokenrail", "-c", "model_providers.tokenrail.name=tokenrail"),
        *("-c", f"model_providers.tokenrail.base_url={roomy_stand_in.url}/v1"),
    )
    assert answer == "It is 4711."


def test_claude_code(roomy_stand_in, tmp_path):
    answer = ask_coding_agent(
        roomy_stand_in,
        tmp_path,
        calling("Read", json.dumps({"file_path": str(tmp_path / "note.txt")})),
        *("claude", "--print"),
        ANTHROPIC_BASE_URL=roomy_stand_in.url,
        ANTHROPIC_API_KEY="none",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    assert answer == "It is 4711."
