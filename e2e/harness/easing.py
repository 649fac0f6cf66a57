"""Makes clients ease off when they outrun a move, as they can on a busy machine."""

import time

# No wait of a machine that keeps up is longer.
USUAL_SECONDS = 20


class Easing:
    """Wrap each wait for the move in it. The longer that lasts, the longer the clients rest between their calls."""

    def __init__(self) -> None:
        self._began: float | None = None

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._began = None

    @property
    def rest(self) -> float:
        began = self._began
        return 0 if began is None else max(0, time.monotonic() - began - USUAL_SECONDS) / 2
