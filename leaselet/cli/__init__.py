"""The `leaselet` command. Its modules are private."""

from leaselet.cli import listing, operating, serving
from leaselet.cli.common import Commands

main = Commands(
    "leaselet",
    help="Runs Python work on machines that can leave at any moment, and loses none of it.",
    commands=[
        serving.up,
        serving.down,
        serving.head,
        serving.agent,
        listing.status,
        listing.nodes,
        listing.leases,
        listing.why,
        operating.drain,
        operating.cordon,
        operating.uncordon,
        serving.ca,
    ],
)
