"""gRPC: generated code, conversions, channels and the token."""
