"""The formats that JSON Schema defines. registry/builtin.py registers them."""

from tokenrail.grammar.schema.formats import Format

HEX = "[0-9a-fA-F]"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{CLOCK}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DURATION = rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)"

OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"


def _ipv6() -> str:
    group = f"{HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{IPV4})"
    tails = [f"(?:{group}:){{{count}}}{last_two}" for count in range(5, -1, -1)] + [group, ""]
    heads = ["", *(f"(?:(?:{group}:){{0,{count}}}{group})?" for count in range(7))]
    shortened = [f"{head}::{tail}" for head, tail in zip(heads, tails, strict=True)]
    return f"(?:(?:{group}:){{6}}{last_two}|{'|'.join(shortened)})"


IPV6 = _ipv6()
# At most 63 characters, with no hyphen at an end and none in both the third and fourth place.
_LABEL = "A(?:X?A|XAX{0,59}A|X-A(?:X{0,58}A)?)?".replace("A", "[0-9a-zA-Z]").replace(
    "X", "[-0-9a-zA-Z]"
)
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[-0-9a-zA-Z!#$%&'*+/=?^_`{|}~]+"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_INTERNATIONAL = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
_VARIABLE = rf"(?:\w|%{HEX}{{2}})(?:\.?(?:\w|%{HEX}{{2}}))*(?::[1-9]\d{{0,3}}|\*)?"
_TEMPLATE = rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"


def _uri(also: str = "", *, may_be_relative: bool = False) -> str:
    """RFC 3986, with the characters of `also` unreserved."""

    def one_of(others: str) -> str:
        return rf"(?:[-0-9a-zA-Z._~!$&'()*+,;={others}{also}]|%{HEX}{{2}})"

    authority = rf"//(?:{one_of(':')}*@)?(?:\[{IPV6}\]|{one_of('')}*)(?::\d*)?"
    path = f"(?:/{one_of(':@/')}*)?"
    rooted = f"{authority}{path}|/(?:{one_of(':@')}{one_of(':@/')}*)?"
    start = f"[a-zA-Z][-+.0-9a-zA-Z]*:(?:{rooted}|{one_of(':@')}{one_of(':@/')}*)?"
    if may_be_relative:
        start = f"(?:{start}|{rooted}|{one_of('@')}+{path})?"
    return rf"{start}(?:\?{one_of(':@/?')}*)?(?:#{one_of(':@/?')}*)?"


DATE = Format(_DATE)
TIME = Format(_TIME)
DATE_TIME = Format(f"{_DATE}[Tt]{_TIME}")
DURATION = Format(_DURATION)
EMAIL = Format(rf"(?=[^@]{{1,64}}@){_ATOM}(?:\.{_ATOM})*@{_HOST}", 254)
HOSTNAME = Format(_HOST, 253)
IPV4_ADDRESS = Format(IPV4)
IPV6_ADDRESS = Format(IPV6)
UUID = Format(f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}")
URI = Format(_uri())
URI_REFERENCE = Format(_uri(may_be_relative=True))
IRI = Format(_uri(_INTERNATIONAL))
IRI_REFERENCE = Format(_uri(_INTERNATIONAL, may_be_relative=True))
URI_TEMPLATE = Format(_TEMPLATE)
JSON_POINTER = Format(_POINTER)
RELATIVE_JSON_POINTER = Format(rf"(?:0|[1-9]\d*)(?:#|{_POINTER})")
IDN_EMAIL = Format(r"[^\x00-\x20@]+@[^\x00-\x20@]+", 254, is_loose=True)
IDN_HOSTNAME = Format(r"[-.0-9a-zA-Z\xa0-\U0010ffff]+", 253, is_loose=True)
REGEX = Format("(?s:.*)", is_loose=True)
