"""The gRPC face that agents and the head share."""
