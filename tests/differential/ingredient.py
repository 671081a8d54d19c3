import sys
import textwrap
from dataclasses import dataclass, field


@dataclass
class Ingredient:
    """A part of a script. Its top-level names are unique among all ingredients, so any can be mixed."""

    name: str
    source: str
    # Each is what follows `submit(`, with the right result. They run in this order, in one worker.
    calls: dict
    # Files beside the script, by their paths.
    files: dict = field(default_factory=dict)
    # A statement for the initializer.
    initializer: str = ""
    since: tuple = (3, 11)

    def __post_init__(self):
        self.source = textwrap.dedent(self.source).strip() + "\n"
        self.files = {path: textwrap.dedent(text).lstrip() for path, text in self.files.items()}

    @property
    def is_available(self):
        return sys.version_info >= self.since
