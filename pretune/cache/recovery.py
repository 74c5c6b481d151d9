"""A sound database made of all that is whole in a damaged one."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from pretune.cache.database import Database, target_info
from pretune.cache.salvage import Salvage, envelopes_in
from pretune.cache.stored import is_later_envelope
from pretune.schema.errors import BadInput, DamagedData


def rebuilt(path: Path) -> bytes:
    """The bytes of the new file. Raises DamagedData if nothing is whole."""
    data = path.read_bytes()
    with Database.in_memory() as plans:
        # The first page holds the header and the schema, so a new one can stand in. With a size of 0 the file's holds.
        first_page = bytearray(plans.connection.serialize()[:4096])
        first_page[28:32] = bytes(4)
        images = data, bytes(first_page) + data[len(first_page) :]
        rows = list(_rows(images, "records NOT INDEXED", "rowid", "target", "key", "data"))
        code = (blob for (blob,) in _rows(images, "attachments NOT INDEXED", "rowid", "data"))
        found = Salvage([*envelopes_in(data), *(blob for _, _, blob in rows), *code])
        # SQLite cannot reach the rows of a damaged page, but their bytes are there, and so are deleted records'.
        listed = {*_rows(images, "records INDEXED BY records_by_key", "target", "target", "key")}
        for name, info in _rows(images, "targets NOT INDEXED", "rowid", "id", "info"):
            with suppress(BadInput):
                if info:
                    plans.add_target(target_info(name.decode("latin-1"), info))
        for name, key, ids in _rows(images, "bans NOT INDEXED", "rowid", "target", "key", "ids"):
            with suppress(BadInput):
                if re.fullmatch(b"[0-9a-f]{32}", key):
                    plans.ban(name.decode("latin-1"), key.decode(), re.findall("[0-9a-f]{12}", ids.decode("latin-1")))
        in_rows = {blob for _, _, blob in rows}
        for known in found.targets():
            target, whole = known.id.encode(), found.contents(known.id)
            kept = [(key, blob) for key, blob in whole if blob in in_rows or (target, key.encode()) in listed]
            kept += [
                (key.decode("latin-1"), blob) for at, key, blob in rows if at == target and is_later_envelope(blob)
            ]
            if kept:
                plans.add_target(known.info)
                plans.restore(known.id, kept, found)
        if not plans.targets():
            raise DamagedData(f"{path} is damaged, and nothing in it is whole; to start afresh, delete that file")
        return plans.connection.serialize()


def _rows(images: tuple[bytes, ...], table: str, order: str, *columns: str) -> Iterator[tuple[bytes, ...]]:
    """A scan stops at the damage, so there is one from each end."""
    wanted, seen = ", ".join(f"CAST(ifnull({name}, '') AS BLOB)" for name in columns), set()
    for image, direction in product(images, ("ASC", "DESC")):
        with suppress(sqlite3.Error, UnicodeDecodeError), Database.in_memory(image) as damaged:
            for row in damaged.connection.execute(f"SELECT {wanted} FROM {table} ORDER BY {order} {direction}"):
                if row not in seen:
                    seen.add(row)
                    yield row
