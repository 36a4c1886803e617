"""Which headers a payload may set."""

import re

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")

_CREDENTIAL = re.compile(r"authorization|cookie|api-?key|secret|password|(^|-)(auth|token)($|-)")
# These frame or route the request, change its method, or carry its identity.
_RESERVED = re.compile(
    r"host|content-(length|encoding)|transfer-encoding|accept-encoding|connection|keep-alive"
    r"|upgrade|te|trailer|expect|forwarded|(proxy|x-forwarded|webhook)-.*|x-(original|rewrite)-url"
    r"|x-host|x-http-method|.*method-override|.*idempotency-?key"
)


def folded(name: str) -> str:
    """Normalize a header's name. Many servers read `_` as `-`."""
    return name.lower().replace("_", "-")


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(folded(name)))


def unreserved(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("a header's name is malformed. Use letters, digits and hyphens")
    if _RESERVED.fullmatch(folded(name)):
        raise ValueError(f"{name} decides how the request travels or repeats. Leave it out")
    return name


def checked(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if is_credential(unreserved(name)):
            raise ValueError(f"{name} would store a credential. Name a secret in `auth` instead")
        if not VALUE.fullmatch(value):
            raise ValueError(f"{name} is not printable ASCII, or has a space at an end. Mend that")
    if len(set(map(folded, headers))) < len(headers):
        raise ValueError("a header is given in two spellings. Keep one")
    return headers
