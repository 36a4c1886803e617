"""Which run holds a start key or a business key, for whom, and who may have its result.

A key counts within its tenant. A run from before that rule has `Run.UNKNOWN_TENANT`, and its keys
counted for the whole site. Those still stop everybody who is not known to be of another tenant.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import QuerySet

from durable_agent import codec, tenants
from durable_agent.errors import Conflict, Unreadable
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Run, visibility
from durable_agent.tenants import NO_TENANT, Tenant

_WITHIN_A_TENANT = "t"  # Begins the hash of such a business key. It is not a hexadecimal digit.


@dataclass(frozen=True)
class Asker:
    """Whoever presents a key: their tenant, and the user who started their run."""

    tenant: Tenant
    starter_id: Any = None
    # For a tick of beat: the headers of its entry, which may name a tenant in any way.
    audience: str = ""

    @property
    def tenant_hash(self) -> str:
        is_anyone = self.tenant == NO_TENANT and not self.audience
        return "" if is_anyone else sha256(codec.canonical([*self.tenant, self.audience]))


def tenant_of(run: Run) -> Tenant:
    """The run's tenant. A run from 0.1.0 may name it only in its headers, and not in a label."""
    headers = {}
    if run.tenant_hash == Run.UNKNOWN_TENANT:
        with suppress(Unreadable):
            headers = codec.decode(run.plan.nodes[0].options.get("headers", {}))
    return Tenant.of({**tenants.labels_from(headers), **run.labels})


def of_start_key(key: str, asker: Asker | None) -> Run | None:
    """The run that holds a start key. With no `asker`, the key is unique on the whole site."""
    runs = Run.objects.filter(key_hash=sha256(key))
    if asker is None:
        return runs.first()
    found = list(runs.filter(tenant_hash__in=[asker.tenant_hash, "", Run.UNKNOWN_TENANT]))
    own = [run for run in found if run.tenant_hash == asker.tenant_hash]
    return next(iter(own or [run for run in found if binds(run, asker.tenant)]), None)


def find_by_key(runs: QuerySet[Run], key: str, tenant: Tenant) -> Run | None:
    """The one of `runs` with this start key, for a caller who may know little of its tenant."""
    with_key = runs.filter(key_hash=sha256(key)).only("labels", "tenant_hash")
    found = [run for run in with_key if not tenant_of(run).is_known_to_differ_from(tenant)]
    if tenant != NO_TENANT:
        found = [run for run in found if tenant_of(run) == tenant] or found
    if len(found) > 1:
        raise Conflict(f"Runs of several tenants have the key {key!r}. Name the run by its id.")
    return runs.get(pk=found[0].pk) if found else None


def business_key(key_hash: str, asker: Asker) -> str:
    """The hash of a business key within the asker's tenant, from its hash on the whole site."""
    if not asker.tenant_hash or key_hash.startswith(_WITHIN_A_TENANT):
        return key_hash
    return _WITHIN_A_TENANT + sha256(f"{asker.tenant_hash}:{key_hash}")[1:]


def may_share(holder: Run, asker: Asker) -> bool:
    """Whether the asker may have the result of the run that holds its key."""
    if holder.tenant_hash == Run.UNKNOWN_TENANT and tenant_of(holder) != asker.tenant:
        return False
    if asker.starter_id in (None, holder.started_by_id) or not visibility.is_configured():
        return True
    starter = get_user_model()._default_manager.filter(pk=asker.starter_id).first()
    return starter is not None and visibility.runs(starter).filter(pk=holder.pk).exists()


def binds(holder: Run, tenant: Tenant) -> bool:
    """Whether a key that this run took for the whole site counts for the tenant."""
    theirs = tenant_of(holder)
    if holder.tenant_hash == Run.UNKNOWN_TENANT:
        return not theirs.is_known_to_differ_from(tenant)
    return bool(tenant.name) and theirs == tenant  # `TENANT_LABEL` was set after it had started.
