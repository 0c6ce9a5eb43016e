"""Put a page together with its styles and scripts, so that it fetches nothing."""

import re
from importlib import resources

_INCLUDE = re.compile(r"/\* include (\S+) \*/")


def asset(path: str) -> str:
    """The text of a file of the package, by its path there.

    Each `/* include PATH */` in it is replaced by that file.
    """
    text = resources.files("tokenrail").joinpath(path).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda found: asset(found[1]), text)
