"""A model that is a program: `LLM("program:COMMAND")` runs COMMAND once for each answer."""

import shlex
import subprocess
import sys

import tokenrail


class Program(tokenrail.TextModel):
    """The program reads the prompt on its standard input, and prints its answer."""

    def write(self, query: tokenrail.Query) -> str:
        turns = [turn["content"] for turn in query.prompt] if query.is_chat else [query.prompt]
        line, prompt = self.config.model, "\n\n".join(turns)
        # Windows splits a command itself, and its paths have backslashes.
        command = line if sys.platform == "win32" else shlex.split(line)
        done = subprocess.run(
            command, input=prompt, stdout=subprocess.PIPE, encoding="utf-8", check=True, timeout=300
        )
        return done.stdout
