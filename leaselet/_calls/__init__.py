"""From `submit` or `map` to a call that waits to be sent."""
