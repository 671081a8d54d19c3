"""What each training program records, a line for each event, in the folder that its first argument names."""

import os
import signal
import sys
import time
from pathlib import Path

# Longer than the 5 s after which `accelerate launch` kills a program that it has passed TERM to.
_SAVE_S = 6
_ATTEMPT = os.environ["LEASELET_ATTEMPT"]


class Witness:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._is_signalled = False
        self._steps = 0
        signal.signal(signal.Signals[f"SIG{sys.argv[2]}"], self._on_signal)

    def step(self, total: float) -> int:
        """`total` is the sum of `rank + 1` over the world. Gives 1 if it is time to stop."""
        self._steps += 1
        if self._steps == 5:
            self._record(f"sum={total:g}")
        time.sleep(0.05)
        return int(self._is_signalled or (_ATTEMPT != "1" and self._steps >= 5))

    def save(self, seconds: float = _SAVE_S) -> None:
        if _ATTEMPT == "1":
            time.sleep(seconds)
            # This fails if a launcher that has died had the other end.
            print(f"rank {self._rank} has saved", file=sys.stderr, flush=True)
            self._record("saved")

    def _on_signal(self, *_: object) -> None:
        self._is_signalled = True
        self._record("signalled")

    def _record(self, event: str) -> None:
        with Path(sys.argv[1], f"{_ATTEMPT}-{self._rank}").open("a") as file:
            file.write(f"{event}\n")
