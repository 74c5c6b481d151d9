"""One of a snapshot's sorted indexes, which is believed only as far as the data bears it out.

An entry is sound if the bytes that it points to have its name. A search that ends between two sound neighbours has
truly found nothing. The data lies in the order of the index, so what unsound entries have lost is between the data of
the sound ones around them.
"""

import re
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Annotated

import msgspec

from pretune.cache.stored import is_later_envelope

ENTRY = struct.Struct(">16sQI")  # a problem's key or an attachment's digest, then offset and length

Location = tuple[int, int]  # offset and length

# The start of an envelope, as far as the length of its body.
_ENVELOPE = re.compile(rb"(?=(\x93\x01(?:[\0-\x7f]|\xcc.|\xcd..|\xce.{4})(\xc4.|\xc5..|\xc6.{4})))", re.DOTALL)


class Extent(msgspec.Struct, frozen=True):
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    count: Annotated[int, msgspec.Meta(ge=0)] = 0


class SnapshotIndex:
    def __init__(
        self,
        read: Callable[[int, int], bytes],
        note_damage: Callable[[], None],
        file_size: int,
        extent: Extent,
        name_of: Callable[[bytes], str | None],
        max_bytes: int,
    ) -> None:
        self._read, self._note_damage, self._file_size = read, note_damage, file_size
        self._offset, self._count = extent.offset, extent.count
        self._name_of, self._max_bytes = name_of, max_bytes
        self._unsound: set[int] = set()
        self._gaps: dict[int, dict[str, Location]] = {}

    def find(self, name: str, intact: bool) -> bytes | None:
        """`intact` says that the file's checksum has been seen to match."""
        position = bisect_left(range(self._count), name, key=lambda position: self._entry(position)[0])
        if position < self._count and (entry := self._entry(position))[0] == name:
            data = self.data(entry[1])
            if intact or self._name_of(data) == name:
                return data
        elif intact or all(self._is_sound(each) for each in (position - 1, position) if 0 <= each < self._count):
            return None
        location = self._find_past_damage(name)
        return location and self.data(location)

    def locations(self, intact: bool) -> dict[str, Location]:
        if intact:
            entries = ENTRY.iter_unpack(self._read(self._offset, self._count * ENTRY.size))
            return {name.hex(): (offset, length) for name, offset, length in entries}
        sound = list(filter(self._is_sound, range(self._count)))
        locations = dict(map(self._entry, sound))
        for low, high in pairwise([-1, *sound, self._count]):
            if high - low > 1:
                locations |= self._gap(low, high)
        return locations

    def data(self, location: Location) -> bytes:
        offset, length = location
        return self._read(offset, length) if length <= self._max_bytes and offset + length <= self._file_size else b""

    def _entry(self, position: int) -> tuple[str, Location]:
        name, offset, length = ENTRY.unpack(self._read(self._offset + position * ENTRY.size, ENTRY.size))
        return name.hex(), (offset, length)

    def _is_sound(self, position: int) -> bool:
        if position not in self._unsound:
            name, location = self._entry(position)
            if self._name_of(self.data(location)) == name:
                return True
            self._unsound.add(position)
        return False

    def _find_past_damage(self, name: str) -> Location | None:
        """Bisect by sound entries alone."""
        low, high = -1, self._count
        while high - low > 1:
            middle = (low + high) // 2
            probe = next(filter(self._is_sound, chain(range(middle, high), range(middle - 1, low, -1))), None)
            if probe is None:
                return self._gap(low, high).get(name)
            found, location = self._entry(probe)
            if found == name:
                return location
            low, high = (probe, high) if found < name else (low, probe)
        return None

    def _gap(self, low: int, high: int) -> dict[str, Location]:
        """What lies between two sound entries, or an end of the index, with none but unsound ones between."""
        if low not in self._gaps:
            listed = {name: location for name, location in map(self._entry, range(low + 1, high)) if location[1]}
            # A later release's envelope does not tell its name, so there the index has to be believed.
            if sum(is_later_envelope(self.data(location)) for location in listed.values()) < high - low - 1:
                self._note_damage()
            candidates = {*listed.values(), *self._envelopes(low, high)}
            whole = {name: location for location in sorted(candidates) if (name := self._name_of(self.data(location)))}
            above = self._entry(low)[0] if low >= 0 else ""
            below = self._entry(high)[0] if high < self._count else "g"
            taken = set(whole.values())
            locations = {name: location for name, location in listed.items() if location not in taken} | whole
            self._gaps[low] = {name: location for name, location in locations.items() if above < name < below}
        return self._gaps[low]

    def _envelopes(self, low: int, high: int) -> Iterator[Location]:
        reach = (high - low - 1) * self._max_bytes
        start = sum(self._entry(low)[1]) if low >= 0 else None
        end = self._entry(high)[1][0] if high < self._count else None
        if start is None:
            start = 0 if end is None else max(end - reach, 0)
        if end is None:
            end = min(start + reach, self._offset) if low >= 0 else self._offset
        return ((start + offset, length) for offset, length in envelopes(self._read(start, max(end - start, 0))))


def envelopes(data: bytes) -> Iterator[Location]:
    """Whatever begins as an envelope does. Its checksum tells whether it is one."""
    return ((match.start(), len(match[1]) + int.from_bytes(match[2][1:])) for match in _ENVELOPE.finditer(data))
