"""What runs in the template, the shims and the workers. None of it imports gRPC, so all may fork."""
