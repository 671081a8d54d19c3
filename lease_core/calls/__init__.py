"""How calls and their results are packed, on both ends. Free of gRPC, as workers import it."""
