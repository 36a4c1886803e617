"""Checking a run's chain of receipts, and that its rows say what was signed."""

from uuid import UUID

from durable_agent.evidence import histories, keys
from durable_agent.evidence.chains import check_chain
from durable_agent.evidence.receipts import BadReceipt, Statement, unseal
from durable_agent.models import Operation, Receipt, Run
from durable_agent.reports import comparison

MAX_READINGS = 20


def problems(run: Run, trusted: keys.Keys | None = None) -> list[str]:
    """Why the run's receipts do not prove what its rows say. Empty if they do."""
    return _problems(run.id, keys.trusted() if trusted is None else trusted)


def problems_of(operation: Operation, *, with_chain: bool) -> list[str]:
    """The same for one operation's rows. Without the chain, only its own receipts are read."""
    return _problems(operation.run_id, keys.trusted(), operation.id, with_chain)


def flaw(receipt: Receipt) -> str | None:
    """Why this one does not verify. Only its run's whole chain shows that none is missing."""
    try:
        return comparison.of_receipt(receipt, *unseal(receipt.envelope, keys.trusted()))
    except BadReceipt as error:
        return str(error)


def _problems(
    run_id: UUID, trusted: keys.Keys, only: UUID | None = None, with_chain: bool = True
) -> list[str]:
    """A worker may commit between two of our queries, and its rows then seem to lack receipts.

    So whatever differs is read again, and counts once two readings in a row are the same. That
    takes no lock, and works on a read-only database.
    """
    receipts = Receipt.objects.filter(run=run_id)
    operations = Operation.objects.filter(run=run_id).values_list("pk", flat=True)
    suspects = {str(only)} if only else None
    earlier: list[comparison.Difference] = []
    for _ in range(MAX_READINGS):
        if with_chain:
            statements, broken = _read_chain(run_id, list(receipts.all()), trusted)
        else:
            statements, broken = _read_each(list(receipts.filter(operation=only)), trusted)
        if broken:
            return broken
        signed = histories.by_operation(statements)
        ids = {*signed, *map(str, operations)} if suspects is None else suspects
        differing = comparison.of_operations(run_id, ids, signed)
        found = list(differing.values())
        if not only and (of_run := comparison.of_run(run_id, statements)):
            found.append(of_run)
        if not found or found == earlier:
            break
        earlier, suspects = found, set(differing)
    return [finding for difference in found for finding in difference.findings]


def _read_chain(
    run_id: UUID, receipts: list[Receipt], trusted: keys.Keys
) -> tuple[list[Statement], list[str]]:
    report = check_chain(str(run_id), [one.envelope for one in receipts], trusted)
    broken = report.problems or [
        f"Receipt {receipt.sequence} does not verify: {why}."
        for receipt, signed in zip(receipts, report.signed, strict=True)
        if (why := comparison.of_receipt(receipt, *signed))
    ]
    return [statement for statement, _ in report.signed], broken


def _read_each(receipts: list[Receipt], trusted: keys.Keys) -> tuple[list[Statement], list[str]]:
    broken = [
        f"Receipt {receipt.sequence} does not verify: {why}."
        for receipt in receipts
        if (why := flaw(receipt))
    ]
    return [] if broken else [unseal(one.envelope, trusted)[0] for one in receipts], broken
