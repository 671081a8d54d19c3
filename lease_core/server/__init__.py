"""The shell that agents and the head share: a process, a gRPC server, and the driver of a state machine."""
