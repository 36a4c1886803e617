"""A stand-in for Slack's Web API, on loopback. It keeps Slack's documented limits.

It also builds the request that Slack sends when somebody presses a button.
"""

import hashlib
import hmac
import json
import threading
import time
from collections import defaultdict
from html import unescape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN, SECRET, WORKSPACE = "xoxb-for-tests", "a-signing-secret-for-tests", "T0123ABCD"
CHANNEL, OTHER_CHANNEL = "C0123ABCD", "C0ACME"

#: A fault: the call has its effect, and the connection is closed with no answer.
LOST = object()


class Refusal(Exception):
    pass


class Slack(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.numbers = count(1)
        self.settings = {
            "SLACK_API_URL": f"http://127.0.0.1:{self.server_port}/api/",
            "SLACK_BOT_TOKEN": TOKEN,
            "SLACK_SIGNING_SECRET": SECRET,
            "SLACK_WORKSPACE": WORKSPACE,
        }
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.messages, self.private, self.calls, self.members = [], [], [], {}
        #: For each method, what its next calls meet: an error's name, `LOST`, or a function.
        self.faults = defaultdict(list)

    def close(self):
        self.shutdown()
        self.server_close()

    def member(self, email, **fields):
        """Add a person, and return their id."""
        own = f"U{next(self.numbers)}"
        usual = {"team_id": WORKSPACE, "is_email_confirmed": True, "deleted": False}
        self.members[own] = {"id": own, **usual, "profile": {"email": email}, **fields}
        return own

    def click(self, message, action, member, *, note=None, team=WORKSPACE, value=None):
        """The body of the request for a press of one of this message's buttons."""
        button = buttons(message)[action]
        typed = {
            block["block_id"]: {
                block["element"]["action_id"]: {"type": "plain_text_input", "value": note}
            }
            for block in message["blocks"]
            if block["type"] == "input"
        }
        pressed = {"value": value or button["value"], "action_ts": self.timestamp()}
        payload = {
            "type": "block_actions",
            "team": {"id": team},
            "user": {"id": member, "team_id": self.members[member]["team_id"]},
            "container": {
                "type": "message",
                "channel_id": message["channel"],
                "message_ts": message["ts"],
            },
            "state": {"values": typed},
            "actions": [{**button, **pressed}],
        }
        return urlencode({"payload": json.dumps(payload)})

    def timestamp(self):
        return f"1700000000.{next(self.numbers):06}"

    def chat_postMessage(self, given):
        if given["channel"] not in (CHANNEL, OTHER_CHANNEL):
            raise Refusal("channel_not_found")
        self.messages.append(message := {**_checked(given), "ts": self.timestamp()})
        return {"channel": message["channel"], "ts": message["ts"]}

    def chat_update(self, given):
        if len(given["text"].encode()) > 4_000:
            raise Refusal("msg_too_long")
        for place, message in enumerate(self.messages):
            if (message["channel"], message["ts"]) == (given["channel"], given["ts"]):
                self.messages[place] = {**message, **_checked(given)}
                return {}
        raise Refusal("message_not_found")

    def chat_postEphemeral(self, given):
        self.private.append((given["user"], shown(_checked(given))))
        return {}

    def users_info(self, given):
        if given["user"] not in self.members:
            raise Refusal("user_not_found")
        return {"user": self.members[given["user"]]}


def signed(body, *, secret=SECRET, age=0):
    """The headers with which Slack sends this body."""
    at = int(time.time()) - age
    mac = hmac.new(secret.encode(), f"v0:{at}:{body}".encode(), hashlib.sha256).hexdigest()
    return {"X-Slack-Request-Timestamp": str(at), "X-Slack-Signature": f"v0={mac}"}


def buttons(message):
    rows = [block for block in message["blocks"] if block["type"] == "actions"]
    return {button["action_id"]: button for row in rows for button in row["elements"]}


def texts(message):
    """The text objects that a reader sees, but for those of the controls."""
    for block in message["blocks"]:
        if block["type"] in ("header", "section", "context"):
            yield from block.get("elements") or [block["text"]]


def shown(message):
    return "\n".join(unescape(one["text"]) for one in texts(message))


def _checked(message):
    blocks = message["blocks"]
    if len(json.dumps(blocks, ensure_ascii=False)) > 13_200:
        raise Refusal("msg_blocks_too_long")
    if not message.get("text"):
        raise Refusal("no_text")
    if len(blocks) > 50 or not all(map(_is_valid, blocks)):
        raise Refusal("invalid_blocks")
    return message


def _is_valid(block):
    match block:
        case {"type": "header", "text": text}:
            return _fits(text, 150)
        case {"type": "section", "text": text}:
            return _fits(text, 3_000, "mrkdwn")
        case {"type": "context", "elements": [_, *_] as elements}:
            return len(elements) <= 10 and all(_fits(one, 3_000, "mrkdwn") for one in elements)
        case {"type": "input", "label": label, "element": {"type": "plain_text_input"} as field}:
            return _fits(label, 2_000) and field.get("max_length", 1) <= 3_000
        case {"type": "actions", "elements": [_, *_] as elements}:
            is_distinct = len({one["action_id"] for one in elements}) == len(elements) <= 25
            fit = (_fits(one["text"], 75) and len(one["value"]) <= 2_000 for one in elements)
            return is_distinct and all(fit)
    return False


def _fits(text, limit, *other_types):
    return text["type"] in ("plain_text", *other_types) and 0 < len(text["text"]) <= limit


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        slack, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        is_json = "json" in self.headers["Content-Type"]
        given = json.loads(body) if is_json else dict(parse_qsl(body or url.query))
        slack.calls.append(method := url.path.removeprefix("/api/"))
        fault = slack.faults[method].pop(0) if slack.faults[method] else None
        try:
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                raise Refusal("invalid_auth")
            if isinstance(fault, str):
                raise Refusal(fault)
            if callable(fault):
                fault()
            answer = {"ok": True, **getattr(slack, method.replace(".", "_"))(given)}
        except Refusal as refusal:
            answer = {"ok": False, "error": str(refusal)}
        if fault is LOST:
            return
        self.send_response(429 if fault == "ratelimited" else 200)
        if fault == "ratelimited":
            self.send_header("Retry-After", "60")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass
