"""A reader for mailboxes, as mail programs export them."""

import contextlib
import email
import email.policy
import mailbox
from collections.abc import Iterator
from pathlib import Path


def read_mailbox(path: Path) -> Iterator[dict[str, str] | Exception]:
    """One row for each message: its headers by their lower-case names, and its `body`."""
    if not path.is_file():
        raise ValueError("there is no such file")
    with contextlib.closing(mailbox.mbox(path, create=False)) as box:
        for key in box.iterkeys():
            message = email.message_from_bytes(box.get_bytes(key), policy=email.policy.default)
            if (body := message.get_body(("plain",))) is None:
                # An error that is yielded fails this row alone.
                yield ValueError("the message has no plain text")
                continue
            headers = {name.lower(): str(value) for name, value in message.items()}
            try:
                yield headers | {"body": body.get_content().strip()}
            except LookupError as unknown_charset:
                yield unknown_charset
