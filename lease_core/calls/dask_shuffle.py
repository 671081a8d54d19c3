"""Keeps Dask's default shuffle from losing rows.

It shuffles through a temporary folder that one task makes. Unpickled on a node with another disk, the folder's
handle would make an empty folder of the same name, and Dask would take that for the whole.
"""

import os
import shutil
import sys
import threading
from typing import Any

from lease_core.calls.context import running
from lease_core.errors import LeaseletError

_loading = threading.Lock()


def reduce_shuffle_folder(handle: Any) -> Any:
    if not str(handle.path).endswith(".partd"):
        return None
    # The worker that made it may exit long before the shuffle ends, so the client is to delete it instead.
    to_delete = sys.modules["partd.file"].cleanup_files
    is_handed_over = running.make_context is not None and handle.path in to_delete
    if is_handed_over:
        to_delete.remove(handle.path)
        handle._explicitly_given_path = True
    return open_shuffle_folder, (type(handle), handle.path, is_handed_over)


def open_shuffle_folder(kind: Any, path: str, is_handed_over: bool) -> object:
    with _loading:
        is_here = os.path.isdir(path)
        if not is_here and not is_handed_over and running.make_context:
            raise LeaseletError(
                f"Dask shuffles through the folder {path}, which is on another node's disk, so it would lose rows. "
                'Shuffle by tasks instead: dask.config.set({"dataframe.shuffle.method": "tasks"}), before the '
                "collection is built. Or set Dask's temporary_directory to a folder that every node shares."
            )
        handle = kind(path)
        if not is_here:
            # Or a node on the client's machine would find it.
            shutil.rmtree(path, ignore_errors=True)
        elif is_handed_over:
            sys.modules["partd.file"].cleanup_files.append(path)
        return handle
