"""Take the credentials out of settings that are to be stored."""

import re
from typing import Any

# Both "hf_token" and "apiKey" end with such a word. "max_tokens" and "key_mapping" do not.
_SECRET_NAME = re.compile(
    r"(token|key|key_id|secret|passw(or)?d|passphrase|credentials?|auth(orization)?"
    r"|cookies?|headers|proxy|proxies|storage_options)$",
    re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"(bos|eos|pad|unk|sep|cls|mask)_token")
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*://)(?:\S*@)?(?P<place>[^\s?#]*)\S*")


def without_credentials(data: Any) -> Any:
    """JSON data without the members that are named as secrets, or any URL's login and query."""
    if isinstance(data, dict):
        return {k: without_credentials(v) for k, v in data.items() if not _is_secret(k)}
    if isinstance(data, list):
        return list(map(without_credentials, data))
    if isinstance(data, str) and (url := _URL.fullmatch(data)):
        return url["scheme"] + url["place"]
    return data


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _SPECIAL_TOKEN.fullmatch(name)
