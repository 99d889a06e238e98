"""Connects the processes that torchrun has started, and stops all of them if one fails."""

import json
import logging
import os
import re
import socket
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

from torch import distributed as dist

from detkit.distributed.world import LONG_TIMEOUT, SHORT_TIMEOUT, World
from detkit.errors import RunError, Stopped, abridge, as_detkit_error

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
GRACE_SECONDS = 10  # for the main thread to notice by itself
GLOO_ERROR = r"gloo|Connection (closed|reset)"
LOST_FIX = "look at the other ranks' output, and at dmesg for a process that was killed for memory; then --resume"
JOINING_FIX = "start every node with the same torchrun options, and let them reach each other's ports"


class Launch(NamedTuple):
    """One torchrun command on one node. Its `id` stays the same when it restarts its processes."""

    id: str
    has_restarted: bool

    @classmethod
    def current(cls) -> "Launch":
        """The launch that started this process."""
        # torchrun makes a log folder with a random name, and under it ATTEMPT/RANK/error.json.
        error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        log_folder = error_file.parent.parent.parent
        host = zlib.crc32(socket.gethostname().encode())  # the id is stored, and a host's name often holds its user's
        launch_id = f"{host}/{os.getppid()}/{log_folder.name}"

        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(launch_id, has_restarted=restarts != "0")


@contextmanager
def join_world() -> Iterator[World]:
    """Connect to the other processes that torchrun started, if any, and yield their World.

    If one process fails inside the block, all stop with its message. Only rank 0 logs anything
    less than an error.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield World()
        return

    with ExitStack() as stack:
        try:
            world, store = _rendezvous()
            _make_groups(world, store, stack)
        except (ValueError, RuntimeError) as error:
            what = f"the processes cannot connect to each other: {error}"
            raise RunError(what, "WORLD_SIZE is set", JOINING_FIX) from None

        if not world.is_main:
            logger = logging.getLogger("detkit")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)

        # The watchdog has a connection of its own, since the first may be stuck waiting.
        with Watchdog(world, store.clone()):
            yield world
            world.gather(None)  # rank 0 may host the store, so it leaves last


def _rendezvous() -> tuple[World, dist.Store]:
    store, rank, size = next(dist.rendezvous("env://", timeout=SHORT_TIMEOUT))
    prefix = _agree_on_a_prefix(store, rank, size)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return World(rank, size, local_rank, local_size), dist.PrefixStore(prefix, store)


def _agree_on_a_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A prefix for the store's keys that no earlier attempt has used.

    torchrun keeps its store when it restarts, with the dead processes' addresses in it. So each
    rank posts a new key, at which rank 0 answers with the prefix, and then confirms under it.
    """
    own_key = f"detkit/{uuid.uuid4().hex}"
    if rank > 0:
        store.set(f"detkit/hello/{rank}", own_key)
        prefix = store.get(own_key).decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return prefix

    prefix = own_key
    deadline = time.monotonic() + SHORT_TIMEOUT.total_seconds()
    for other in range(1, size):
        while not store.check([f"{prefix}/joined/{other}"]):
            # The key may still be a dead process's, so it is read again each time.
            reply_key = store.get(f"detkit/hello/{other}").decode()
            store.set(reply_key, prefix)
            time.sleep(0.01)
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} did not join")
    return prefix


def _make_groups(world: World, store: dist.Store, stack: ExitStack) -> None:
    with _stdout_to_stderr():
        if not dist.is_initialized():
            stack.enter_context(_default_group(world, store))
        world.object_group = dist.new_group(backend="gloo", timeout=LONG_TIMEOUT)
        world.step_group = dist.new_group(backend="gloo", timeout=SHORT_TIMEOUT)


@contextmanager
def _default_group(world: World, store: dist.Store) -> Iterator[None]:
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size, timeout=SHORT_TIMEOUT)
    yield
    # Not in a `finally`: after a failure, taking NCCL down could wait for ever on the lost rank.
    dist.destroy_process_group()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Some builds of gloo announce their peers on standard output, which is for the results."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


class Watchdog:
    """A context that posts this rank's failure to the store, and watches for another rank's.

    A thread does the watching, so a failure also reaches the ranks that are stuck waiting for it.
    The store's RuntimeErrors are ignored throughout: it may have gone with its node.
    """

    def __init__(self, world: World, store: dist.Store) -> None:
        self._world = world
        self._store = store
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="detkit watchdog", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._done.set()
        self._thread.join()
        if error is None or (isinstance(error, Stopped) and error.by_all):
            return

        if _is_lost_contact(error):
            what = f"contact with a process was lost: {error}"
            raise self._posted_failure() or RunError(what, self._last_seen(), LOST_FIX)
        self._post_failure(error)

    def _watch(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            with suppress(RuntimeError):
                self._store.set(f"phase/{self._world.rank}", self._world.phase)

            failure = self._posted_failure()
            if failure is None:
                continue
            # gloo raises when a peer has gone. NCCL just waits, and Python cannot interrupt that.
            has_noticed = self._done.wait(GRACE_SECONDS)
            if not has_noticed:
                log.error("%s", failure)
                os._exit(1)

    def _post_failure(self, error: BaseException) -> None:
        error = as_detkit_error(error)
        what = f"rank {self._world.rank} failed in {self._world.phase}: {error.what}"
        message = json.dumps([what, error.where, error.fix])
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", message)  # the first one is the cause

    def _posted_failure(self) -> RunError | None:
        with suppress(RuntimeError):
            if self._store.check(["failure"]):
                what, where, fix = json.loads(self._store.get("failure"))
                return RunError(what, where, fix)
        return None

    def _last_seen(self) -> str:
        """What each rank was last doing, in words."""
        ranks_in: dict[str, list[int]] = {}
        with suppress(RuntimeError):
            for rank in range(self._world.size):
                if self._store.check([f"phase/{rank}"]):
                    phase = self._store.get(f"phase/{rank}").decode()
                    ranks_in.setdefault(phase, []).append(rank)
        if not ranks_in:
            return f"rank {self._world.rank}, in {self._world.phase}"

        # The rarest phases come first, since a stuck rank is alone in its own.
        phases = sorted(ranks_in, key=lambda phase: len(ranks_in[phase]))
        sightings = [f"rank {abridge(ranks_in[phase])} in {phase}" for phase in phases]
        return f"last seen: {'; '.join(sightings)}"


def _is_lost_contact(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return True
    # gloo raises plain RuntimeErrors, so only their text identifies them.
    return isinstance(error, RuntimeError) and bool(re.search(GLOO_ERROR, str(error)))
