"""Expressions for the formats of JSON Schema.

Where a standard allows what common parsers refuse, such as the year 0, a leap second or the port
99999, the expression follows the parsers.
"""

_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_MONTH_AND_DAY = (
    r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
)
_DATE = rf"(({_YEAR})-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,12}})?([Zz]|[+-]{_CLOCK})"

_COUNT = r"\d{1,10}"
_DAYS = rf"{_COUNT}(Y({_COUNT}M({_COUNT}D)?)?|M({_COUNT}D)?|D)"
_HOURS = rf"T{_COUNT}(H({_COUNT}M({_COUNT}S)?)?|M({_COUNT}S)?|S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_BEYOND_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef" + "".join(
    rf"\U{plane:04x}0000-\U{plane:04x}fffd" for plane in range(1, 14)
)


def _ipv6(last: str, groups: int) -> str:
    """Addresses that end in `last`, after this many groups, or after fewer and a `::`."""
    starts = [":", *(f"({_GROUP}:){{{count}}}" for count in range(1, groups))]
    shortened = (f"{start}:({_GROUP}:){{0,{groups - 1 - n}}}" for n, start in enumerate(starts))
    return f"(({_GROUP}:){{{groups}}}|{'|'.join(shortened)}){last}"


_HEX_IPV6 = f"{_ipv6(_GROUP, 7)}|::|({_GROUP}:){{1,7}}:"


def _joined(characters: str, joint: str, length: int, ending: str) -> str:
    """One to four parts within `length`. Each run is followed by a literal, which compiles fast."""
    parts = ([f"{characters}{{1,{(length + 1) // count - 1}}}"] * count for count in range(1, 5))
    return f"({'|'.join(joint.join(each) + ending for each in parts)})"


# Within the standards' bounds: 64 before the @, 63 for a label and 254 in all.
_LABELS = _joined("[A-Za-z0-9]", "-", 44, r"\.")
_HOSTNAME = f"{_LABELS}{{0,4}}{_joined('[A-Za-z0-9]', '-', 44, '')}"
_MAILBOX = _joined(r"[\w%'+-]", r"\.", 56, "@")
_EMAIL = f"{_MAILBOX}{_LABELS}{{1,4}}[A-Za-z]{{2,16}}"

_PORT = r":(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"


def _uri(more: str = "", *, is_reference: bool = False) -> str:
    """The syntax of RFC 3986, with `more` unreserved characters."""

    def character(extra: str) -> str:
        return rf"([\w.~!$&'()*+,;={extra}{more}-]|%{_HEX}{_HEX})"

    host = rf"({character(':')}*@)?({character('')}+|\[({_HEX_IPV6})\])({_PORT})?"
    path = f"(/{character(':@/')}*)?"
    rooted = f"//{host}{path}|///{character(':@/')}*|/({character(':@')}+{path})?"
    absolute = f"[A-Za-z][A-Za-z0-9+.-]*:({rooted}|{character(':@')}+{path})"
    relative = f"|{rooted}|({character('@')}+{path})?" if is_reference else ""
    return rf"({absolute}{relative})(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"


_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"
_TEMPLATE = (
    rf"([\w.~!$&()*+,;=:@/?#\[\]-]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
)
_POINTER = r"(/([^/~]|~[01])*)*"

STRING_FORMATS: dict[str, str | None] = {
    "date": _DATE,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-email": _EMAIL,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": f"{_HEX_IPV6}|{_ipv6(_IPV4, 6)}",
    "iri": _uri(_BEYOND_ASCII),
    "iri-reference": _uri(_BEYOND_ASCII, is_reference=True),
    "json-pointer": _POINTER,
    "regex": None,  # Valid expressions are not a regular language.
    "relative-json-pointer": rf"(0|[1-9]\d{{0,5}})(#|{_POINTER})",
    "time": _TIME,
    "uri": _uri(),
    "uri-reference": _uri(is_reference=True),
    "uri-template": _TEMPLATE,
    "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    # Not in the standard, but pydantic writes it and checks it.
    "uuid4": f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}",
}
"""For each format, an expression that matches only valid values."""


def _any_hostname(more: str = "") -> str:
    label = f"[A-Za-z0-9{more}][A-Za-z0-9{more}-]{{0,62}}"
    return rf"{label}(\.{label}){{0,8}}"


def _any_email(more: str = "") -> str:
    atom = rf"\w!#$%&'*+/=?^`{{|}}~{more}"
    mailbox = rf'[{atom}-][{atom}.-]{{0,63}}|"[ !#-\[\]-~]{{1,62}}"'
    return rf"({mailbox})@({_any_hostname(more)}|\[[0-9a-fA-FIPv:.]{{2,50}}\])"


WIDE_FORMATS = {
    "email": _any_email(),
    "hostname": _any_hostname(),
    "idn-email": _any_email(r"\xa0-\U0010ffff"),
    "idn-hostname": _any_hostname(r"\xa0-\U0010ffff"),
    "regex": r"[\s\S]*",
}
"""For use under a guard: expressions that match the rarer valid values too, and some others."""

_RUN = r"[\w.~!$&'()*+,;=:@/?-]*"
_PATHS = [f"/{_RUN}#{_RUN}", *(f"/{_RUN}" + f"%{_HEX}{_HEX}{_RUN}" * count for count in range(4))]
_FLAT_URIS = [
    f"[a-z][a-z0-9]{{1,9}}://[A-Za-z0-9][A-Za-z0-9.-]*{port}{rest}"
    for port in ("", _PORT)
    for rest in ("", rf"\?{_RUN}", *_PATHS)
]
_FLAT_REFERENCES = [*_FLAT_URIS, *(path.replace("/", r"/\w", 1) for path in _PATHS)]

FLAT_FORMATS = {
    **dict.fromkeys(("uri", "iri"), _FLAT_URIS),
    **dict.fromkeys(("uri-reference", "iri-reference"), _FLAT_REFERENCES),
}
"""For use under a `maxLength` with no guard: forms with no groups, which compile quickly."""
