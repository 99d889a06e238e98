"""Takes one process's failure to all the others, even to those that are stuck waiting for it."""

import json
import logging
import os
import re
import threading
from contextlib import suppress
from types import TracebackType

from torch import distributed as dist

from detkit.distributed.world import World
from detkit.errors import DetkitError, RunError, Stopped, abridge

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
GRACE_SECONDS = 10  # for the main thread to notice by itself
LOST_FIX = "look at the other ranks' output, and at dmesg for a process that was killed for memory; then --resume"


class Watchdog:
    def __init__(self, world: World, store: dist.Store) -> None:
        self._world, self._store, self._done = world, store, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="detkit watchdog", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._done.set()
        self._thread.join()
        if error is None or (isinstance(error, Stopped) and error.by_all):
            return
        if _is_lost_contact(error):
            raise self._failure() or RunError(f"contact with a process was lost: {error}", self._phases(), LOST_FIX)
        known = error if isinstance(error, DetkitError) else DetkitError(f"{type(error).__name__}: {error}")
        message = [f"rank {self._world.rank} failed in {self._world.phase}: {known.what}", known.where, known.fix]
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", json.dumps(message))  # the first one is the cause

    def _watch(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            with suppress(RuntimeError):
                self._store.set(f"phase/{self._world.rank}", self._world.phase)
            # gloo raises when a peer has gone. NCCL just waits, and Python cannot interrupt that.
            if (failure := self._failure()) and not self._done.wait(GRACE_SECONDS):
                log.error("%s", failure)
                os._exit(1)

    def _failure(self) -> RunError | None:
        with suppress(RuntimeError):  # the store has gone with its node
            if self._store.check(["failure"]):
                return RunError(*json.loads(self._store.get("failure")))
        return None

    def _phases(self) -> str:
        """Where each rank was last seen. The rarest places come first, since a stuck rank is alone in its own."""
        ranks: dict[str, list[int]] = {}
        with suppress(RuntimeError):
            for rank in range(self._world.size):
                if self._store.check([f"phase/{rank}"]):
                    ranks.setdefault(self._store.get(f"phase/{rank}").decode(), []).append(rank)
        places = sorted(ranks, key=lambda phase: len(ranks[phase]))
        seen = "; ".join(f"rank {abridge(ranks[phase])} in {phase}" for phase in places)
        return f"last seen: {seen}" if seen else f"rank {self._world.rank}, in {self._world.phase}"


def _is_lost_contact(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors."""
    from_gloo = isinstance(error, RuntimeError) and re.search(r"gloo|Connection (closed|reset)", str(error))
    return isinstance(error, dist.DistError) or bool(from_gloo)
