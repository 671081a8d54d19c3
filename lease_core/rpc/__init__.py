"""gRPC: generated code, conversions, channels and the token."""

# Of gRPC's own log, unless GRPC_VERBOSITY says otherwise.
verbosity = "ERROR"
