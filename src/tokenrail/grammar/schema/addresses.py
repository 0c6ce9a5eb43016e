"""Patterns for the URLs, e-mail addresses and networks that pydantic accepts.

Its parsers take much that no pattern could, so each of these is the part of it that people write.
"""

import re
from typing import Any

from tokenrail.grammar.schema.standard_formats import HEX, IPV4, IPV6, OCTET

# No two hyphens stand together, as "xn--" would have to be followed by valid Punycode.
_LABEL = "[0-9a-zA-Z]+(?:-[0-9a-zA-Z]+)*"
# A last label that is a number would make the host an IP address.
_HOST = rf"(?:(?:{_LABEL}\.)*(?=[a-zA-Z]){_LABEL}|{IPV4}|\[{IPV6}\])"
_PORT = r"(?::(?:[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_USER = r"(?:[-\w.~%]+(?::[-\w.~%!$&*+]+)?@)?"
_CHARACTER = rf"(?:[-\w.~!$&()*+,;=:@/]|%{HEX}{{2}})"
_PATH = f"(?:/{_CHARACTER}*)?"
_QUERY = rf"(?:\?(?:{_CHARACTER}|\?)*)?(?:#(?:{_CHARACTER}|\?)*)?"
_SPECIAL_DOMAINS = "arpa|invalid|local|localhost|onion|test"

# With this many characters in all, no part is too long.
LONGEST_EMAIL = 64
EMAIL = rf"[-\w%+']+(?:\.[-\w%+']+)*@(?:{_LABEL}\.)+(?!(?i:{_SPECIAL_DOMAINS})\b)[a-zA-Z]{{2,}}"


def url(facts: dict[str, Any]) -> str:
    named = facts.get("allowed_schemes")
    authority = f"{_USER}{_HOST}{_PORT}"
    if facts["type"] == "multi-host-url":
        authority += f"(?:,{_HOST}{_PORT})*"
    schemes = [re.escape(name) for name in named or () if name != "file"]
    with_host = "|".join(schemes) if named else "(?!file:)[a-z][-+.0-9a-z]*"
    options = [f"(?:{with_host})://{authority}{_PATH}"] if with_host else []
    if not facts.get("host_required"):
        options += [f"file:///(?!/){_CHARACTER}*"] if not named or "file" in named else []
        bare = [name for name in ("mailto", "tel", "urn", "data") if not named or name in named]
        options += [f"{name}:(?!/){_CHARACTER}+" for name in bare]
    return f"(?:{'|'.join(options)}){_QUERY}"


def _numbers(values: Any) -> str:
    return f"(?:{'|'.join(map(str, values))})"


def _ipv4_networks() -> str:
    """The pattern of IPv4 networks, in which no bit is set past the prefix."""
    options = [f"{IPV4}(?:/32)?"]
    for length in range(32):
        whole, bits = divmod(length, 8)
        octets = [OCTET] * whole + [_numbers(range(0, 256, 256 >> bits))] + ["0"] * (3 - whole)
        options.append(r"\.".join(octets) + f"/{length}")
    return "|".join(options)


def _ipv6_networks() -> str:
    options, group = [f"{IPV6}(?:/128)?"], f"{HEX}{{1,4}}"
    for length in range(0, 112, 4):
        whole, digits = divmod(length // 4, 4)
        groups = f"(?:{group}(?::{group}){{0,{whole - 1}}})?" if whole else ""
        if digits:
            groups += f"|(?:{group}:){{{whole}}}{HEX}{{1,{digits}}}{'0' * (4 - digits)}"
        options.append(f"(?:{groups})::/{_numbers(range(length, length + 4))}")
    return "|".join(options)


NETWORKS = {
    "ipv4address": IPV4,
    "ipv6address": IPV6,
    "ipv4interface": f"{IPV4}(?:/{_numbers(range(33))})?",
    "ipv6interface": f"{IPV6}(?:/{_numbers(range(129))})?",
    "ipv4network": _ipv4_networks(),
    "ipv6network": _ipv6_networks(),
}
NETWORKS |= {
    f"ipvany{kind}": f"{NETWORKS[f'ipv4{kind}']}|{NETWORKS[f'ipv6{kind}']}"
    for kind in ("address", "interface", "network")
}
