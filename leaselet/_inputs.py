"""What must be on a node before work starts there: its `inputs`, and its `workdir`."""

import os
import site
import sys

from msgspec.structs import replace

from lease_core.calls.wire import Setup
from leaselet._options import Options
from leaselet._ref import Ref, store
from leaselet._session import Session


def ship(session: Session, options: Options) -> Options:
    """Uploads the workdir. The options that it gives keep all the inputs alive."""
    if options.workdir is None:
        return options
    from leaselet._workdir import pack

    return replace(options, shipped=store(session, pack(options.workdir)))


def references(options: Options) -> list[Ref]:
    return [*options.inputs, *filter(None, [options.shipped])]


def setup_for(options: Options, initializer: tuple[int, bytes] | None = None) -> Setup:
    paths = _own_paths()
    if options.workdir and options.shipped:
        inside = (os.path.relpath(p, options.workdir) if _is_in(p, options.workdir) else p for p in paths)
        return Setup((".", *inside), "", True, initializer, options.shipped.id)
    return Setup(paths, options.cwd or _current_directory(), options.cwd is not None, initializer)


def _is_in(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _own_paths() -> tuple[str, ...]:
    """What the script has on `sys.path` beyond its interpreter's own, such as its own folder."""
    standard = os.path.dirname(os.__file__)
    installed = {*site.getsitepackages(), site.getusersitepackages(), standard, os.path.join(standard, "lib-dynload")}
    paths = [entry or _current_directory() for entry in sys.path if isinstance(entry, str) and entry not in installed]
    return tuple(os.path.abspath(path) for path in paths if path)


def _current_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
