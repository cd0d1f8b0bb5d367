"""Versioned JSON files that many processes may update, replaced whole or not at all."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")

MAX_FILE_BYTES = 256 << 20


class FileError(ValueError):
    """A file that cannot be read or written. The message names it."""


@dataclass(slots=True)
class _Decoded:
    item: Any


def read(
    path: Path, header: dict[str, Any], name: str, decode: Callable[[Any], Item]
) -> list[Item]:
    """Decodes the list `name` of a file with the fields of `header`. A missing file is empty."""
    items: list[Item] = []
    reading_items = False

    def decode_at_once(fields: dict[str, Any]) -> Any:
        """Holding every item's dicts would double the time. Errors wait for the header's."""
        try:
            return _Decoded(decode(fields)) if "problem" in fields else fields
        except (KeyError, ValueError, TypeError):
            return fields

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes(), object_hook=decode_at_once)
        if (version := document["version"]) != header["version"]:
            raise ValueError(
                f"it has format version {version!r}, and this release reads {header['version']}"
            )
        for field, expected in header.items():
            if document[field] != expected:
                raise ValueError(f"its {field} is {document[field]!r}, not {expected!r}")
        listed, reading_items = document[name], True
        items.extend(each.item if type(each) is _Decoded else decode(each) for each in listed)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (KeyError, OSError, ValueError, TypeError, RecursionError) as error:
        where = f"in entry {len(items) + 1}, " * reading_items
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(f"cannot read {path}: {where}{cause}") from error
    return items


@contextmanager
def updating(path: Path) -> Iterator[None]:
    """Makes other writers wait."""
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error}") from error


def write(path: Path, header: dict[str, Any], name: str, items: Iterable[Any]) -> None:
    """Puts each item on its own line. The caller is `updating` the file."""
    lines = ",\n".join(f"  {json.dumps(item)}" for item in items)
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w") as file:
            file.write(f'{json.dumps(header)[:-1]}, "{name}": [\n{lines}\n]}}\n')
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
