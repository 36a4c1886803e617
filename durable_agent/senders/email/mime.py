"""An `Email` as Django's message, written so that files and headers arrive as they were approved.

Django would change a text file's line endings, and from 6.0 it would cut a long URL in a header
into encoded words, which mail programs do not read as a link.
"""

from copy import copy
from email.encoders import encode_base64
from email.header import Header
from email.mime.base import MIMEBase
from email.policy import EmailPolicy
from typing import Any, NamedTuple

from django.core.mail import EmailMultiAlternatives
from pydantic import BaseModel, ValidationError

from durable_agent.errors import Refused
from durable_agent.senders.email.attachments import Attachment
from durable_agent.senders.email.headers import MAX_LINE
from durable_agent.senders.email.message import Email, Files, Headers


class _Extras(BaseModel, hide_input_in_errors=True, title="Email"):
    attachments: Files
    headers: Headers


def compose(email: Email, message_id: str) -> "Message":
    """Files and headers are checked again, since a task's body may have added to them."""
    try:
        extras = _Extras(attachments=email.attachments, headers=email.headers)
    except ValidationError as error:
        raise Refused(f"The message cannot be sent: {error}") from None
    message = Message(
        subject=email.subject,
        body=email.body,
        from_email=email.from_email,
        to=email.to,
        cc=email.cc,
        bcc=email.bcc,
        reply_to=email.reply_to,
        headers={**extras.headers, "Message-ID": message_id},
    )
    if email.html:
        message.attach_alternative(email.html, "text/html")
    message.attachments = [_File.of(one) for one in extras.attachments]
    message.unbroken = tuple(message.extra_headers)
    return message


class Message(EmailMultiAlternatives):
    """Its `attachments` are Django's usual tuples, which backends and users' tests expect."""

    #: The headers that are folded only where a line would otherwise pass the limit.
    unbroken: tuple[str, ...] = ()

    def attachments_as_parts(self) -> list[Any]:
        return [one.as_part() if isinstance(one, _File) else one for one in self.attachments]

    def message(self, **options: Any) -> Any:
        with_parts = copy(self)
        with_parts.attachments = self.attachments_as_parts()
        mime: Any = EmailMultiAlternatives.message(with_parts, **options)
        if isinstance(mime.policy, EmailPolicy):  # From Django 6.0.
            mime.policy = mime.policy.clone(refold_source="none")
        else:
            mime.policy = mime.policy.clone(max_line_length=MAX_LINE)
        for name, value in self.extra_headers.items():
            if name in self.unbroken:
                del mime[name]
                mime.set_raw(name, Header(value, header_name=name).encode(" ", MAX_LINE))
        return mime


class _File(NamedTuple):
    filename: str
    content: str | bytes
    mimetype: str

    @classmethod
    def of(cls, file: Attachment) -> "_File":
        is_text = file.mimetype.startswith("text/")
        return cls(file.filename, file.content.decode() if is_text else file.content, file.mimetype)

    def as_part(self) -> MIMEBase:
        """In base64 even if it is text, since nothing on the way rewrites that."""
        part = MIMEBase(*self.mimetype.split("/"))
        if isinstance(self.content, str):
            part.set_param("charset", "utf-8")
        part.set_payload(self.content.encode() if isinstance(self.content, str) else self.content)
        encode_base64(part)
        part.add_header("Content-Disposition", "attachment", filename=self.filename)
        return part
