"""The `leaselet` command. Its modules are private."""

from leaselet.cli import completion, daemons, drain, jobs, observability, queues, services, status, submit
from leaselet.cli.common import Commands

main = Commands(
    "leaselet",
    help="Runs Python work on machines that can leave at any moment, and loses none of it.",
    commands=[
        daemons.up,
        daemons.down,
        daemons.head,
        daemons.agent,
        submit.run,
        submit.submit,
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
        status.status,
        status.nodes,
        status.leases,
        status.actors,
        status.why,
        observability.dashboard,
        observability.events,
        observability.trace,
        drain.drain,
        drain.cordon,
        drain.uncordon,
        daemons.ca,
        completion.completion,
    ],
)
