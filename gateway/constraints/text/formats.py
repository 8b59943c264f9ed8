"""For each `format` of JSON Schema, an expression for its values.

Where a standard allows what common parsers refuse, such as the year 0 or the port 99999, the
expression follows the parsers.
"""

from typing import NamedTuple


class Format(NamedTuple):
    pattern: str
    is_wider: bool = False
    """Whether the pattern also matches invalid values, which the validator then rules out."""
    longest: int | None = None


_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_MONTH_AND_DAY = (
    r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
)
_DATE = rf"(({_YEAR})-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d{{1,12}})?([Zz]|[+-]{_CLOCK})|23:59:60Z)"

_COUNT = r"\d{1,10}"
_DAYS = rf"{_COUNT}(Y({_COUNT}M({_COUNT}D)?)?|M({_COUNT}D)?|D)"
_HOURS = rf"T{_COUNT}(H({_COUNT}M({_COUNT}S)?)?|M({_COUNT}S)?|S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_GROUPS = rf"{_GROUP}(:{_GROUP}){{0,6}}"
_IPV6 = (
    rf"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})|({_GROUPS})?::({_GROUPS})?"
    rf"|(?:{_GROUPS})?::({_GROUP}:)?{_IPV4}"
)
# Where it is part of something else, the validator says which of these are addresses.
_IP_LITERAL = r"\[[0-9a-fA-FIPv:.]{2,50}\]"
_NOT_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"


def _hostname(more: str) -> str:
    label = rf"[A-Za-z0-9{more}]([A-Za-z0-9{more}-]{{0,61}}[A-Za-z0-9{more}])?"
    return rf"{label}(\.{label})*"


def _email(more: str) -> str:
    atom = rf"[\w!#$%&'*+/=?^`{{|}}~{more}-]+"
    mailbox = rf'(?=[^@]{{1,64}}@){atom}(\.{atom})*|"[ !#-\[\]-~]{{1,62}}"'
    return rf"({mailbox})@({_hostname(more)}|{_IP_LITERAL})"


def _uri(more: str, *, is_reference: bool = False) -> str:
    def character(extra: str) -> str:
        return rf"([\w.~!$&'()*+,;={extra}{more}-]|%{_HEX}{_HEX})"

    port = r":(\d{0,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
    host = rf"({character(':')}*@)?({character('')}+|{_IP_LITERAL})({port})?"
    path = rf"(/{character(':@/')}*)?"
    rooted = rf"//{host}{path}|///{character(':@/')}*|/({character(':@')}+{path})?"
    tail = rf"(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"
    absolute = rf"[A-Za-z][A-Za-z0-9+.-]{{0,39}}:({rooted}|{character(':@')}+{path})"
    relative = rf"|{rooted}|({character('@')}+{path})?" if is_reference else ""
    return f"({absolute}{relative}){tail}"


_POINTER = r"(/([^/~]|~[01])*)*"
_VARIABLE = r"\w[\w.%]*(:[1-9]\d{0,3}|\*)?"
_TEMPLATE = rf"([\w.~!$&()*+,;=:@/?#%\[\]{_NOT_ASCII}-]|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"

STRING_FORMATS = {
    "date": Format(_DATE),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}"),
    "duration": Format(rf"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)"),
    "email": Format(_email(""), is_wider=True, longest=254),
    "hostname": Format(_hostname(""), is_wider=True, longest=253),
    "idn-email": Format(_email(_NOT_ASCII), is_wider=True, longest=254),
    "idn-hostname": Format(_hostname(_NOT_ASCII), is_wider=True, longest=253),
    "ipv4": Format(_IPV4),
    "ipv6": Format(_IPV6, is_wider=True),
    "iri": Format(_uri(_NOT_ASCII), is_wider=True),
    "iri-reference": Format(_uri(_NOT_ASCII, is_reference=True), is_wider=True),
    "json-pointer": Format(_POINTER),
    "regex": Format(r"[\s\S]*", is_wider=True),
    "relative-json-pointer": Format(rf"(0|[1-9]\d{{0,9}})(#|{_POINTER})"),
    "time": Format(_TIME),
    "uri": Format(_uri(""), is_wider=True),
    "uri-reference": Format(_uri("", is_reference=True), is_wider=True),
    "uri-template": Format(_TEMPLATE, is_wider=True),
    "uuid": Format("-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12))),
    # Not in the standard, but pydantic writes it and checks it.
    "uuid4": Format(f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"),
}
