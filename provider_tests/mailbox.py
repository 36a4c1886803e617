"""The recipient's mailbox, read over IMAP: it alone can say how many copies arrived."""

import imaplib
import ssl
import time
from email import message_from_bytes, policy

from provider_tests.variables import optional, required

PATIENCE_SECONDS = 120
POLL_SECONDS = 3


def copies(word):
    """The messages with this word in their subject, once the first has come and no more follow."""
    deadline, before = time.monotonic() + PATIENCE_SECONDS, []
    while time.monotonic() < deadline:
        if (found := _search(word)) and len(found) == len(before):
            break
        before = found
        time.sleep(POLL_SECONDS)
    return found


def _search(word):
    host, user, password = required("IMAP_HOST", "IMAP_USER", "IMAP_PASSWORD")
    port = int(optional("IMAP_PORT", "993"))
    # imaplib's own context would not verify the certificate.
    with imaplib.IMAP4_SSL(
        host, port, ssl_context=ssl.create_default_context(), timeout=30
    ) as imap:
        imap.login(user, password)
        imap.select("INBOX", readonly=True)
        _, [numbers] = imap.search(None, "SUBJECT", word)
        fetched = [imap.fetch(number, "(BODY.PEEK[])")[1] for number in (numbers or b"").split()]
    sources = [part[1] for parts in fetched for part in parts if isinstance(part, tuple)]
    return [message_from_bytes(source, policy=policy.default) for source in sources]
