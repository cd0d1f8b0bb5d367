"""Files that are replaced whole or not at all, and versioned JSON that many processes update."""

import glob
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

Item = TypeVar("Item")

MAX_FILE_BYTES = 256 << 20


class FileError(ValueError):
    """A file that cannot be read or written. The message names it."""


class OtherKindError(FileError):
    """A JSON file that is whole, but that holds something else."""


def user_path(text: str | os.PathLike[str]) -> Path:
    """A shell leaves the ~ of `--db=~/x` as it is."""
    # Path.expanduser would raise for a file whose name merely starts with ~.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _behind_links(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error}") from error


def _inherit_access(draft: int, old: os.stat_result) -> None:
    """Only root can give a file away, and some file systems have no owners or modes."""
    with suppress(OSError):
        os.fchown(draft, -1, old.st_gid)
        os.fchown(draft, old.st_uid, -1)
    with suppress(PermissionError):
        os.fchmod(draft, stat.S_IMODE(old.st_mode))


def check_replaceable(path: Path) -> None:
    """Lets a command fail before its work, and not after."""
    if path.exists() and not path.is_file():
        return
    if path.exists() and not path.stat().st_mode & 0o222:
        raise FileError(f"cannot write {path}: it is read-only")
    if not os.access(folder := _behind_links(path).parent, os.W_OK):
        raise FileError(f"cannot write {path}: {folder} is missing or not writable")


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.new")


def _output_stream(file: os.stat_result) -> int | None:
    """The descriptor of standard output or error, if a shell has sent it to this file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(file, os.fstat(descriptor)):
                return descriptor
    return None


def holds_content(path: Path) -> bool:
    """Whether `replacing` it would lose what it holds."""
    return path.is_file() and not _output_stream(path.stat())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk.

    A link stays a link, and the file keeps its mode, group and owner. A device or a pipe has
    nothing to lose and is written directly. So is /dev/stdout, also where it leads to a log.
    """
    with _naming_errors(path):
        try:
            old = path.stat()
        except FileNotFoundError:
            old = None
        stream = _output_stream(old) if old else None
        if stream or (old and not stat.S_ISREG(old.st_mode)):
            with os.fdopen(os.dup(stream), "wb") if stream else path.open("wb") as file:
                yield file
            return
        check_replaceable(path)
        target = _behind_links(path)
        draft = _draft_of(target)
        try:
            with draft.open("xb") as file:
                if old:
                    _inherit_access(file.fileno(), old)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        for draft in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.new"):
            with suppress(OSError):  # Its writer was killed.
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        yield


@contextmanager
def replacing_together(entry: Path, earlier: Sequence[str]) -> Iterator[Path]:
    """A folder to fill, whose files then take the place of those beside `entry`.

    Readers open `entry` first. It is absent while the others move, so a writer that is killed
    leaves the old set, the new one, or one that fails to open. A link is replaced, not followed,
    because it may lead into a cache that others share.

    Args:
        earlier: glob patterns of the old set's files. Those that the new set lacks are removed.
    """
    folder = entry.parent

    def old_set() -> list[Path]:
        return [entry, *(file for pattern in earlier for file in folder.glob(pattern))]

    for old in old_set():
        if old.is_file() and not old.is_symlink():
            check_replaceable(old)
    with _locked(folder / "saving"):
        (draft := _draft_of(folder / "saving")).mkdir()
        try:
            yield draft
            for new in draft.iterdir():
                with new.open("rb") as file:
                    if (old := folder / new.name).exists():
                        _inherit_access(file.fileno(), old.stat())
                    os.fsync(file.fileno())
        except BaseException:
            shutil.rmtree(draft)
            raise
        for old in old_set():
            old.unlink(missing_ok=True)
        for new in sorted(draft.iterdir(), key=lambda file: file.name == entry.name):
            new.replace(folder / new.name)
        draft.rmdir()


@dataclass(slots=True)
class _Decoded:
    item: Any


def content_of(path: Path, limit: int) -> bytes:
    """A pipe can be read only once, and it has no size to refuse it by."""
    with path.open("rb") as file:
        size, content = os.fstat(file.fileno()).st_size, bytearray()
        # One read of `limit` bytes would reserve that much memory for any file.
        while max(size, len(content)) <= limit:
            if not (block := file.read(1 << 16)):
                return bytes(content)
            content += block
    raise ValueError(f"it is larger than {limit >> 20} MiB")


def read(
    path: Path, header: dict[str, Any], name: str, decode: Callable[[Any], Item]
) -> list[Item]:
    """Decodes the list `name` of a file with the fields of `header`. A missing file is empty."""
    try:
        content = content_of(path, MAX_FILE_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    return parse(path, content, header, name, decode)[1]


def parse(
    path: Path, content: bytes, header: dict[str, Any], name: str, decode: Callable[[Any], Item]
) -> tuple[dict[str, Any], list[Item]]:
    """The other fields of the file at `path`, and its decoded list `name`."""
    items: list[Item] = []
    reading_items, fault = False, FileError

    def decode_at_once(fields: dict[str, Any]) -> Any:
        """Holding every item's dicts would double the time. Errors wait for the header's."""
        try:
            return _Decoded(decode(fields)) if "problem" in fields else fields
        except (KeyError, ValueError, TypeError):
            return fields

    try:
        document = json.loads(content, object_hook=decode_at_once)
        if not isinstance(document, dict) or not document.keys() & (header.keys() - {"version"}):
            fault = OtherKindError
        if (version := document["version"]) != header["version"]:
            raise ValueError(
                f"it has format version {version!r}, and this release reads {header['version']}"
            )
        for field, expected in header.items():
            if document[field] != expected:
                raise ValueError(f"its {field} is {document[field]!r}, not {expected!r}")
        if not isinstance(listed := document.pop(name), list):
            raise ValueError(f"its {name} are not a list")
        reading_items = True
        items.extend(each.item if type(each) is _Decoded else decode(each) for each in listed)
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        where = f"in entry {len(items) + 1}, " * reading_items
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise fault(f"cannot read {path}: {where}{cause}") from error
    return document, items


@contextmanager
def updating(path: Path) -> Iterator[None]:
    """Makes other writers wait, through whichever link they name the file."""
    with _naming_errors(path), _locked(_behind_links(path)):
        yield


def write(path: Path, header: dict[str, Any], name: str, items: Iterable[Any]) -> None:
    """Puts each item on its own line. The caller is `updating` the file."""
    lines = ",\n".join(f"  {json.dumps(item)}" for item in items)
    content = f'{json.dumps(header)[:-1]}, "{name}": [\n{lines}\n]}}\n'.encode()
    if len(content) > MAX_FILE_BYTES:  # Nothing could read it again.
        raise FileError(f"cannot write {path}: it would be larger than {MAX_FILE_BYTES >> 20} MiB")
    with replacing(path) as file:
        file.write(content)
