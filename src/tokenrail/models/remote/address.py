"""Where a server is, and the secrets that go to it and nowhere else."""

import base64
import json
import os
import re
from urllib.parse import SplitResult, parse_qsl, quote, quote_plus, unquote, urlsplit

from tokenrail.errors import ConfigError

_OPENAI = "https://api.openai.com/v1"
_HIDDEN = "[key]"
_SECRET_PARAMETER = re.compile(r"key|token|secret|sig|auth|pass|code|credential", re.IGNORECASE)
# A shorter key, such as "x" or "EMPTY", is a placeholder, and may well be a part of a word.
_SHORTEST_REAL_KEY = 8


class Address:
    """`url` has no secret in it, and may be shown. A bad `base_url` raises `ConfigError`.

    With no `base_url` it is where the `openai` package would go. `OPENAI_API_KEY` goes only there.
    """

    def __init__(self, base_url: str | None, api_key: str | None) -> None:
        usual = os.environ.get("OPENAI_BASE_URL") or _OPENAI
        parts = _split(base_url or usual)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self.query = dict(parse_qsl(parts.query))
        # Whether the variables that begin with OPENAI_ are meant for this server.
        self.is_usual = _origin(parts) == _origin(_split(usual, must_fit=False))
        login = [unquote(each) for each in (parts.username, parts.password) if each]
        if login and api_key:
            raise ConfigError("base_url has a key in it, and api_key is set too. Give only one.")
        ambient = os.environ.get("OPENAI_API_KEY") if self.is_usual else None
        key = (login[-1] if login else api_key or ambient or "").strip()
        if not (key.isascii() and key.isprintable()) and len(login) < 2:
            raise ConfigError("The API key has a character that no header can carry. Check it.")
        self.authorization = f"Bearer {key}" if key else None
        secrets = [key, *(v for name, v in self.query.items() if _SECRET_PARAMETER.search(name))]
        if len(login) == 2:
            secrets.append(base64.b64encode(":".join(login).encode()).decode())
            self.authorization = f"Basic {secrets[-1]}"
        self._spellings = sorted(_spellings(list(filter(None, secrets))), key=len, reverse=True)

    def __repr__(self) -> str:
        return f"Address({self.url!r})"

    def hide_keys(self, message: str) -> str:
        """A message with no key in it."""
        for secret in self._spellings:
            edge = "" if len(secret) >= _SHORTEST_REAL_KEY else r"\b"
            message = re.sub(f"{edge}{re.escape(secret)}{edge}", _HIDDEN, message)
        return message

    def hide_echoes(self, answer: str, request: object) -> str:
        """An answer with no key in it, but for one that the model may have read in the request."""
        for secret in self._spellings:
            is_real = len(secret) >= _SHORTEST_REAL_KEY
            if is_real and secret in answer and secret not in json.dumps(request):
                answer = answer.replace(secret, _HIDDEN)
        return answer


def _spellings(secrets: list[str]) -> set[str]:
    """Each secret as it is, and as a URL or JSON would have it."""
    in_urls = [spell(secret, safe="") for secret in secrets for spell in (quote, quote_plus)]
    in_json = [json.dumps(secret)[1:-1] for secret in secrets]
    return {*secrets, *in_urls, *in_json, *(each.replace("/", "\\/") for each in in_json)}


def _split(url: str, must_fit: bool = True) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        # A key with a slash in it would pass for the host and the path.
        fits = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if fits and "@" not in parts.path + parts.fragment:
            return parts
    except ValueError:
        pass
    if not must_fit:
        return urlsplit("")
    # The URL is not shown, as it may hold a key.
    raise ConfigError("base_url is no URL of HTTP. Give one such as http://127.0.0.1:8000/v1.")


def _origin(parts: SplitResult) -> tuple[str, str | None, int]:
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
