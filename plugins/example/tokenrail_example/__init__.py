"""A plugin to copy from. Each thing that it adds has a module of its own."""

from collections.abc import Callable

import tokenrail

Register = Callable[[str, str], None]


@tokenrail.hookimpl
def register_readers(register: Register) -> None:
    register(".mbox", "tokenrail_example.mailboxes:read_mailbox")


@tokenrail.hookimpl
def register_formats(register: Register) -> None:
    register("hex-colour", "#(?:[0-9a-f]{3}){1,2}")


@tokenrail.hookimpl
def register_models(register: Register) -> None:
    register("program", "tokenrail_example.programs:Program")
