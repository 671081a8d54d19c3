"""The head's database, and the election of the head that may write to it."""
