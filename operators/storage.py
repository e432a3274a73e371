"""A folder on any Arrow filesystem. A file appears in it whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from forwhom.operators.errors import InputError


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem
    path: str

    @classmethod
    def at(cls, location: str | Path) -> "Folder":
        if "://" not in str(location):
            return cls(fs.LocalFileSystem(), str(Path(location).expanduser().absolute()))
        try:
            filesystem, path = fs.FileSystem.from_uri(str(location))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{location} cannot be opened: {error}") from error
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.filesystem.type_name}://{self.path}"

    @property
    def is_local(self) -> bool:
        return self.filesystem.type_name == "local"

    @property
    def identity(self) -> str:
        """The same however the path was spelled, and through any link."""
        return str(Path(self.path).resolve() if self.is_local else self)

    def has(self, name: str) -> bool:
        return self.filesystem.get_file_info(f"{self.path}/{name}").type != fs.FileType.NotFound

    def files(self, recursive: bool = False) -> list[fs.FileInfo]:
        """The finished files, sorted by path."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
        finished = (info for info in found if info.is_file and not info.base_name.startswith("."))
        return sorted(finished, key=lambda info: info.path)

    @contextmanager
    def writing(self, name: str) -> Iterator[pa.NativeFile]:
        target = f"{self.path}/{name}"
        parent = target.rpartition("/")[0]
        # An object store shows an upload only when it is complete; a disk needs the rename.
        draft = f"{parent}/.{uuid4().hex}.tmp" if self.is_local else target
        if self.is_local:
            self.filesystem.create_dir(parent)
        try:
            with self.filesystem.open_output_stream(draft, compression=None) as stream:
                yield stream
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(draft)
            raise
        if self.is_local:
            self.filesystem.move(draft, target)

    @contextmanager
    def probe(self) -> Iterator[str]:
        """A file's name, for a while. Whoever sees that file sees this very folder."""
        name = f".probe-{uuid4().hex}"
        self.write_bytes(name, b"")
        try:
            yield name
        finally:
            self.remove(name)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as stream:
            stream.write(content)

    def take_tables(self, local: Path) -> None:
        """Move the Parquet files under a local folder here."""
        for path in local.rglob("*.parquet"):
            self.write_bytes(path.relative_to(local).as_posix(), path.read_bytes())
            path.unlink()

    def read_bytes(self, name: str) -> bytes:
        with self.filesystem.open_input_file(f"{self.path}/{name}") as file:
            return file.read()

    def write_table(self, name: str, table: pl.DataFrame) -> None:
        with self.writing(name) as stream:
            pq.write_table(table.to_arrow(), stream, compression="zstd")

    def scan(self, name: str) -> pl.LazyFrame:
        """A Parquet file, or a folder of them with one schema."""
        path = f"{self.path}/{name}"
        if not self.is_local:
            return pl.scan_pyarrow_dataset(ds.dataset(path, filesystem=self.filesystem))
        paths = [info.path for info in (self / name).files()] if Path(path).is_dir() else [path]
        return pl.scan_parquet(paths, glob=False, hive_partitioning=False)

    def remove(self, name: str) -> None:
        """Delete a file, or a folder with all that is in it."""
        info = self.filesystem.get_file_info(f"{self.path}/{name}")
        with suppress(FileNotFoundError):  # another process may be at the same task
            if info.is_file:
                self.filesystem.delete_file(info.path)
            elif info.type == fs.FileType.Directory:
                self.filesystem.delete_dir(info.path)
