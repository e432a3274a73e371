"""Find the data files that a path names, on a disk, in an object store or on the Hugging Face Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from forwhom.operators.errors import InputError
from forwhom.operators.sources.limits import MAX_DOCUMENT_BYTES
from forwhom.operators.storage import Folder

FILE_TYPES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_TYPES_HINT = f"Data files end in {', '.join(FILE_TYPES)}, perhaps followed by {', '.join(COMPRESSIONS)}."


@dataclass(frozen=True)
class DataFile:
    filesystem: fsspec.AbstractFileSystem
    path: str
    name: str  # as the user would write it
    given: str = ""  # the path or glob that found it

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.path).suffix.lower())

    @property
    def type(self) -> str | None:
        path = PurePosixPath(self.path.lower())
        return FILE_TYPES.get((path.with_suffix("") if self.compression else path).suffix)

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that Hive-style folders, such as `user_id=7/`, keep out of the file."""
        return _columns(PurePosixPath(self.path).parent.parts)

    @property
    def found_partition(self) -> dict[str, str | None]:
        """Those of them that the given path does not spell out."""
        spelled = PurePosixPath(self.given).parts
        return _columns([part for part in PurePosixPath(self.path).parent.parts if part not in spelled])

    @property
    def identity(self) -> str:
        """As a `Folder`'s."""
        if isinstance(self.filesystem, ArrowFSWrapper):
            return Folder(self.filesystem.fs, self.path).identity
        return Folder.at(self.path).identity if "file" in self.filesystem.protocol else self.name

    def open(self) -> IO[bytes]:
        return self.filesystem.open(self.path, "rb", compression=self.compression)

    def read(self) -> bytes:
        """For a file that is one document, and cannot be streamed."""
        with self.open() as stream:
            content = stream.read(MAX_DOCUMENT_BYTES + 1)
        if len(content) > MAX_DOCUMENT_BYTES:
            raise InputError(f"{self.name} has over {MAX_DOCUMENT_BYTES:,} bytes, which is the limit. Split it.")
        return content


def _columns(folders: Sequence[str]) -> dict[str, str | None]:
    parts = (folder.partition("=") for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, _, value in parts}


def locate(location: str, pattern: str = "*", also: tuple[str, ...] = ()) -> list[DataFile]:
    """The file, the glob's matches, or the folder's data files whose names match `pattern`.

    `also` names more suffixes to accept. Such a file has no `type`.
    """
    try:
        files = _list_files(location, pattern, also)
    except InputError:
        raise
    except Exception as error:  # each filesystem has its own errors for a refused login or a missing network
        raise InputError(f"{location} cannot be opened: {error}") from error
    if not files:
        raise InputError(f"{location} holds no data files named '{pattern}'. {_TYPES_HINT}")
    return files


def _list_files(location: str, pattern: str, also: tuple[str, ...]) -> list[DataFile]:
    filesystem, path = _filesystem(location)

    def data_file(found: str) -> DataFile:
        name = location.rstrip("/") + found.removeprefix(path) if path in found else found
        return DataFile(filesystem, found, name, path)

    if filesystem.isfile(path):
        file = data_file(path)
        if file.type is None and not path.lower().endswith(also):
            raise InputError(f"{location} is not a type of file that can be read. {_TYPES_HINT}")
        return [file]
    if filesystem.isdir(path):
        found = [
            name
            for name in filesystem.find(path)
            if fnmatch(PurePosixPath(name).name, pattern) and not _is_hidden(name.removeprefix(path))
        ]
    elif not (found := filesystem.glob(path)):
        hint = "Check the address and your access to it" if "://" in location else f"Paths start at {Path.cwd()}"
        raise InputError(f"{location} does not exist. {hint}.")
    return [file for file in map(data_file, sorted(found)) if file.type or file.path.lower().endswith(also)]


def _filesystem(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if location.startswith("s3://"):
        folder = Folder.at(location)
        return ArrowFSWrapper(folder.filesystem), folder.path
    filesystem, path = fsspec.url_to_fs(location)
    return filesystem, path.rstrip("/")


def _is_hidden(relative_path: str) -> bool:
    """Such as .git, .ipynb_checkpoints and Spark's _temporary."""
    return any(part.startswith((".", "_")) for part in relative_path.split("/"))
