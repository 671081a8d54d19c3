"""gRPC: generated code, conversions, channels and the token."""

import os

# gRPC's fork handlers stop and restart its threads in the parent, or print that they cannot, whenever
# the user's program forks. They are no use to a child, which cannot share open streams anyway.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Or each broken connection, which Leaselet handles, would print a line to the user's stderr.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
