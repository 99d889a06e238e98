"""Finds races: two streams use the same bytes, one of them writes, and nothing orders the two.

It goes by addresses and not by tensors. So it also sees memory that the allocator hands out again while another stream
may still be using it, which is what `record_stream` prevents.
"""

import threading
from bisect import bisect_right
from typing import NamedTuple

from tests.simulated_gpu.device import runtime


class Access(NamedTuple):
    name: str
    stream: int
    tick: int


class Stretch(NamedTuple):
    """The history that some neighbouring bytes share."""

    write: Access | None  # the last one
    reads: dict  # since then, each stream's last


class History:
    """All addresses, in stretches. Each reaches from its entry in `_starts` to the next."""

    def __init__(self):
        self._starts = [0]
        self._stretches = [Stretch(None, {})]
        self._lock = threading.Lock()

    def note(self, name, stream, reads, writes):
        """Note a piece of work that a stream has been given, and report its races."""
        with self._lock:
            access = Access(name, stream, runtime.tick(stream))
            for span in reads:
                self._read(access, *span)
            for span in writes:
                self._write(access, *span)

    def _read(self, access, start, end):
        first = self._cut_at(start)
        last = self._cut_at(end)
        for stretch in self._stretches[first:last]:
            _require_order(stretch.write, access)
            stretch.reads[access.stream] = access

    def _write(self, access, start, end):
        first = self._cut_at(start)
        last = self._cut_at(end)
        for stretch in self._stretches[first:last]:
            for earlier in (stretch.write, *stretch.reads.values()):
                _require_order(earlier, access)
        self._starts[first:last] = [start]
        self._stretches[first:last] = [Stretch(access, {})]

    def _cut_at(self, address):
        """Let a stretch start at `address`, and return its index."""
        index = bisect_right(self._starts, address)
        if self._starts[index - 1] == address:
            return index - 1
        whole = self._stretches[index - 1]
        self._starts.insert(index, address)
        self._stretches.insert(index, Stretch(whole.write, dict(whole.reads)))
        return index


def _require_order(earlier, later):
    if earlier is None or earlier.stream == later.stream:
        return
    if not runtime.is_after(later.stream, earlier.stream, earlier.tick):
        runtime.report_fault(f"race: {later.name} does not wait for {earlier.name} on another stream")
