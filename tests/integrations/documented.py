"""The commands and examples of docs/engines.md, so that the tests run what it shows."""

import itertools
import re
import shlex
import textwrap

from tests.support import ROOT

_PAGE = (ROOT / "docs" / "engines.md").read_text()
# They are indented, as the docs' own test would run a fenced one without the engines.
_BLOCKS = [textwrap.dedent(each) for each in re.findall(r"\n\n((?: {4}.*\n|\n(?= {4}))+)", _PAGE)]


def block_with(text):
    (block,) = (each for each in _BLOCKS if text in each)
    return block


def command_with(text):
    """The environment and the words of the one command that holds `text`."""
    words = shlex.split(block_with(text).replace("\\\n", " "))
    settings = list(itertools.takewhile(re.compile(r"\w+=").match, words))
    return dict(each.split("=", 1) for each in settings), words[len(settings) :]


# What tells each command of vLLM from the others.
PLAIN, CUSTOM_TOKENIZER, GRPO = "--tool-call-parser", "custom_tokenizer", "--return-sampling-mask"
