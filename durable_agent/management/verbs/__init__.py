"""The verbs, in the order of `--help`. A new one is a `Verb` and a line here."""

from durable_agent.management.verbs.adopting import Adopt
from durable_agent.management.verbs.base import Verb
from durable_agent.management.verbs.budgeting import SetBudget
from durable_agent.management.verbs.checking import Check
from durable_agent.management.verbs.deciding import Approve, Reject
from durable_agent.management.verbs.erasing import Erase
from durable_agent.management.verbs.evidence import Audit, Export, Verify
from durable_agent.management.verbs.health import Health
from durable_agent.management.verbs.listing import List
from durable_agent.management.verbs.logs import Log
from durable_agent.management.verbs.notifying import Notify
from durable_agent.management.verbs.pausing import Pause, Unpause
from durable_agent.management.verbs.resolving import Compensate, Resolve
from durable_agent.management.verbs.retention import Prune, Reencrypt, Reindex
from durable_agent.management.verbs.revising import Revise
from durable_agent.management.verbs.showing import Show
from durable_agent.management.verbs.starting import Start
from durable_agent.management.verbs.status import Status
from durable_agent.management.verbs.steering import Cancel, Resume
from durable_agent.management.verbs.sweeping import Sweep

VERBS: dict[str, type[Verb]] = {
    "start": Start,
    "list": List,
    "show": Show,
    "log": Log,
    "status": Status,
    "health": Health,
    "check": Check,
    "approve": Approve,
    "reject": Reject,
    "resolve": Resolve,
    "compensate": Compensate,
    "resume": Resume,
    "revise": Revise,
    "budget": SetBudget,
    "cancel": Cancel,
    "notify": Notify,
    "pause": Pause,
    "unpause": Unpause,
    "audit": Audit,
    "export": Export,
    "verify": Verify,
    "sweep": Sweep,
    "prune": Prune,
    "erase": Erase,
    "reencrypt": Reencrypt,
    "reindex": Reindex,
    "adopt": Adopt,
}
