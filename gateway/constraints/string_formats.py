"""For each `format` of JSON Schema, an expression that matches only valid, everyday values."""

_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_MONTH_AND_DAY = (
    r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
)
_DATE = rf"(({_YEAR})-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"

_COUNT = r"\d{1,6}"
_DAYS = rf"{_COUNT}(Y({_COUNT}M({_COUNT}D)?)?|M({_COUNT}D)?|D)"
_HOURS = rf"T{_COUNT}(H({_COUNT}M({_COUNT}S)?)?|M({_COUNT}S)?|S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_SOME_GROUPS = rf"({_GROUP}(:{_GROUP}){{0,2}})?"


def _joined(characters: str, joint: str, length: int, ending: str) -> str:
    """One to four parts within `length`. Each run is followed by a literal, which compiles fast."""
    parts = ([f"{characters}{{1,{(length + 1) // count - 1}}}"] * count for count in range(1, 5))
    return f"({'|'.join(joint.join(each) + ending for each in parts)})"


# Within the standards' bounds: 64 before the @, 63 for a label and 254 in all.
_LABELS = _joined("[A-Za-z0-9]", "-", 44, r"\.")
_HOSTNAME = f"{_LABELS}{{0,4}}{_joined('[A-Za-z0-9]', '-', 44, '')}"
_MAILBOX = _joined(r"[\w%'+-]", r"\.", 56, "@")
_EMAIL = f"{_MAILBOX}{_LABELS}{{1,4}}[A-Za-z]{{2,16}}"

_RUN = r"[\w.~!$&'()*+,;=:@/?-]*"
_ENCODED = rf"{_RUN}(%{_HEX}{_HEX}{_RUN})*"
_PORT = r":([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3})"
_HOST = rf"([\w.~:-]+@)?([A-Za-z0-9.-]*[A-Za-z][A-Za-z0-9]*|{_IPV4})({_PORT})?"
_TAIL = rf"([/?]{_ENCODED})?(#{_ENCODED})?"
_URI = rf"([a-z][a-z0-9+.-]*://{_HOST}|file:///\w*|(urn|mailto|tel|data):[\w+][\w.:@;,+=-]*){_TAIL}"
_REFERENCE = rf"{_URI}|/|/?[\w.~-]+{_TAIL}|#{_ENCODED}"
_POINTER = r"(/([^/~]|~[01])*)*"

STRING_FORMATS: dict[str, str | None] = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-email": _EMAIL,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|{_SOME_GROUPS}::{_SOME_GROUPS}",
    "iri": _URI,
    "iri-reference": _REFERENCE,
    "json-pointer": _POINTER,
    "regex": None,  # Valid expressions are not a regular language.
    "relative-json-pointer": rf"(0|[1-9]\d{{0,5}})(#|{_POINTER})",
    "time": _TIME,
    "uri": _URI,
    "uri-reference": _REFERENCE,
    "uri-template": r"([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(,\w+)*\})*",
    "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    # Not in the standard, but pydantic writes it and checks it.
    "uuid4": f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}",
}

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
"""For use under a `maxLength`: forms with no groups, whose counted runs compile quickly."""
