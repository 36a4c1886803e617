"""Ready-made send tasks, and the parts from which to build your own."""

from durable_agent.senders.email.attachments import Attachment
from durable_agent.senders.email.checks import verify_email
from durable_agent.senders.email.delivery import deliver_email
from durable_agent.senders.email.message import Address, Email, Sent
from durable_agent.senders.email.task import EmailTask, send_email
from durable_agent.senders.http.checks import verify_http, verify_webhook
from durable_agent.senders.http.delivery import deliver_http, deliver_webhook
from durable_agent.senders.http.messages import HttpReply, HttpRequest, Webhook
from durable_agent.senders.http.tasks import HttpTask, WebhookTask, send_http, send_webhook
from durable_agent.senders.provider_keys import brevo_key, resend_key, stripe_v1_key, stripe_v2_key

__all__ = [
    "Address",
    "Attachment",
    "Email",
    "EmailTask",
    "HttpReply",
    "HttpRequest",
    "HttpTask",
    "Sent",
    "Webhook",
    "WebhookTask",
    "brevo_key",
    "deliver_email",
    "deliver_http",
    "deliver_webhook",
    "resend_key",
    "send_email",
    "send_http",
    "send_webhook",
    "stripe_v1_key",
    "stripe_v2_key",
    "verify_email",
    "verify_http",
    "verify_webhook",
]
