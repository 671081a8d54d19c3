"""The `leaselet` command. Its modules are private."""

from leaselet.cli import completion as completing
from leaselet.cli import daemons as serving
from leaselet.cli import drain as operating
from leaselet.cli import jobs, queues, services
from leaselet.cli import observability as watching
from leaselet.cli import status as listing
from leaselet.cli import submit as submitting
from leaselet.cli.common import Commands

main = Commands(
    "leaselet",
    help="Runs Python work on machines that can leave at any moment, and loses none of it.",
    commands=[
        serving.up,
        serving.down,
        serving.head,
        serving.agent,
        submitting.run,
        submitting.submit,
        jobs.jobs,
        jobs.logs,
        jobs.wait,
        jobs.cancel,
        jobs.retry,
        queues.queues,
        queues.queue,
        services.apply,
        services.services,
        services.scale,
        services.undo,
        services.delete,
        listing.status,
        listing.nodes,
        listing.leases,
        listing.actors,
        listing.why,
        watching.dashboard,
        watching.events,
        watching.trace,
        operating.drain,
        operating.cordon,
        operating.uncordon,
        serving.ca,
        completing.completion,
    ],
)
