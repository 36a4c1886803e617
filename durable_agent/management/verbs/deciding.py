"""`approve` and `reject`: a named person's word on a send, or on a workflow's `approval()`."""

from argparse import ArgumentParser, Namespace

from durable_agent import api
from durable_agent.bulk import acts
from durable_agent.errors import Unreadable
from durable_agent.management import filters, lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs import many
from durable_agent.management.verbs.base import Verb
from durable_agent.models import Approval
from durable_agent.reports import documents
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import Action, ApprovalState, Kind

_APPROVAL_HELP = "The approval's number, from `show RUN`."


class Approve(Verb):
    """Approve a send, quoting the digest of the content that you saw."""

    needs_user = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("approval", metavar="ID", help=_APPROVAL_HELP)
        parser.add_argument("--digest", required=True, help="In full, from `show RUN`.")
        parser.add_argument("--note", default="", help="What you checked. Careful review needs it.")

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        approval = lookup.approval(options.approval, user)
        if unreadable := documents.approval(approval)["unreadable"]:
            raise Unreadable(f"{approval} was not approved: nobody can see it. {unreadable}")
        approval = api.approve(approval, user=user, digest=options.digest, note=options.note)
        if approval.state == ApprovalState.APPROVED:
            view = [line(f"Approved {approval}, of the run {approval.run_id}.")]
        else:
            votes = approval.decisions.filter(action=Action.APPROVE).count()
            view = [line(f"{approval} has {votes} of the {approval.quorum} approvals it needs.")]
        viewer, is_send = Viewer(user), approval.operation.kind == Kind.SEND
        warnings = [is_send and viewer.fleet.flag.warning]
        if approval.state == ApprovalState.APPROVED:
            warnings.append(viewer.fleet.worker_problem)
        view += [line(warning, "yellow") for warning in warnings if warning]
        return Report(documents.approval(approval, viewer), view)


class Reject(Verb):
    """Turn a send down, or all the pending ones that the filters choose."""

    needs_user = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("approval", nargs="?", metavar="ID", help=_APPROVAL_HELP)
        parser.add_argument("--note", required=True, help="Why.")
        many.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        many.check_one_or_many(options, options.approval, "ID")
        if options.approval is None:
            return many.run(acts.REJECT, filters.approvals(options), options, output)
        user = lookup.acting(options)
        approval = lookup.approval(options.approval, user)
        if options.dry_run:
            return many.run(acts.REJECT, Approval.objects.filter(pk=approval.pk), options, output)
        approval = api.reject(approval, user=user, note=options.note)
        view = [line(f"Rejected {approval}, of the run {approval.run_id}.")]
        return Report(documents.approval(approval, Viewer(user)), view)
