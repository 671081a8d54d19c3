"""The head's controllers, one for each kind of work that it sees through. Free of I/O."""
