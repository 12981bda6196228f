"""A folder or a prefix in a bucket, seen as keys and bytes."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import posixpath
import re
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError
from obstore.store import LocalStore, from_url

from pmf_dask.errors import AccessError, InputError, access_error
from pmf_dask.storage import config
from pmf_dask.storage.credentials import profile_options

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore, RetryConfig

log = logging.getLogger(__name__)


Location = str | os.PathLike[str]
_SLOW_SECONDS = 10.0  # a request that takes longer is reported
_BUFFER_BYTES = 2**16

PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}  # by scheme, of environment variables
_SILENT_SECONDS = 30.0
_SLOWEST_UPLOAD = 2**14  # bytes a second, for each request
_SMALL_BYTES = 2**16
_PART_BYTES = 5 * 2**20  # the least that S3 and GCS take
_MOST_PARTS = 10_000  # and the most
_PARTS_AT_ONCE = 4
_REQUESTS_AT_ONCE = 10
# obstore stops reading these from the environment once it is given any option of its client.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
    *("read_timeout", "timeout", "user_agent"),
)


class ClaimLostError(AccessError):
    """The job has ended or been replaced, so it may write no more."""


@dataclass(frozen=True)
class Lease:
    """Allows writing for as long as the object `key` in `folder` holds `content`."""

    folder: Store
    key: str
    content: bytes

    def is_valid(self) -> bool:
        return bytes(self.folder.get(self.key) or b"") == self.content


@dataclass(frozen=True)
class Store:
    """Holds only its address, so it travels to workers without credentials."""

    url: str
    lease: Lease | None = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, location: Location) -> Store:
        text = os.fspath(location)
        if not text:
            raise InputError("The path is empty. Give a folder or a URL.")
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        scheme, _, path = text.rstrip("/").partition("://")
        if scheme.lower() == "file":
            return cls(os.path.abspath(unquote(urlsplit(text, allow_fragments=False).path)))
        scheme, (bucket, *names) = scheme.lower(), path.split("/")
        # The message leaves out the address, which may hold a password or a token.
        if scheme not in PREFIXES or ":" in bucket or re.search(r"\?[\w-]+=", path):
            raise InputError(
                f"Cannot use this {scheme}:// address. Give a path, or an s3://, gs:// or "
                "az:// URL with its credentials in the environment."
            )
        is_bucket = re.fullmatch(r"[\w.@-]+", bucket, re.ASCII)
        if not is_bucket or {"", ".", ".."} & {*names} or re.search(r"[\x00-\x1f\x7f]", path):
            raise InputError(
                f"Cannot use {text!r}. Give a bucket's name, and then names between single slashes "
                "that are not . or .. and have no control characters."
            )
        return cls(f"{scheme}://{path}")

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> Store:
        return Store(f"{self.url}/{key}", self.lease)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def contains(self, other: Store) -> bool:
        """Whether `other` is this place or lies below it."""
        outer, inner = (os.path.realpath(s.url) if s.is_local else s.url for s in (self, other))
        return f"{inner}/".startswith(f"{outer.rstrip('/')}/")

    def relative_to(self, other: Store) -> str:
        """The way here from `other`, or the whole address if they share no root."""
        if urlsplit(self.url)[:2] != urlsplit(other.url)[:2]:
            return self.url
        return posixpath.relpath("/" + self.url, "/" + other.url)

    def follow(self, way: str) -> Store:
        """The inverse of `relative_to`."""
        if "://" in way or posixpath.isabs(way):
            return Store(way)
        scheme, separator, path = self.url.rpartition("://")
        return Store(scheme + separator + posixpath.normpath(f"{path}/{way}"))

    def objects(self) -> ObjectStore:
        if self.is_local:
            return LocalStore(self.url)
        return bucket_client(self.url)

    def make_folder(self) -> None:
        """Writing would too, but this takes a failure for a bad --out. A bucket needs none."""
        try:
            if self.is_local:
                os.makedirs(self.url, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make a folder at {self}: {error.strerror}. Choose another --out."
            ) from error

    def require_lease(self) -> None:
        if self.lease and not self.lease.is_valid():
            raise ClaimLostError(
                f"This job no longer holds the claim on {self}: another job has taken it over, or "
                "it was deleted. Repeat the command once the other job has ended."
            )

    @contextlib.contextmanager
    def access(self, key: str = "") -> Iterator[None]:
        """Turns whatever a disk or a bucket raises into an `AccessError` that names the place."""
        notice = None
        if not self.is_local:
            notice = threading.Timer(_SLOW_SECONDS, log.warning, ["Still waiting for %s.", self])
            notice.daemon = True
            notice.start()
        try:
            yield
        except (OSError, BaseError) as error:
            raise access_error(error, self / key if key else self) from error
        finally:
            if notice:
                notice.cancel()

    def get(self, key: str) -> memoryview | None:
        """The object's bytes, or None if there is no such object."""
        with self.access(key), contextlib.suppress(FileNotFoundError, NotFoundError):
            if not self.is_local:
                return memoryview(obstore.get(self.objects(), key).bytes())
            if os.path.isfile(path := os.path.join(self.url, key)):
                with open(path, "rb", buffering=0) as file:
                    return memoryview(file.read())
        return None

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[memoryview | None]:
        """Each is a key, a start and a stop. None stands for an object that is not there."""

        def read(key: str, start: int, stop: int) -> memoryview | None:
            with contextlib.suppress(FileNotFoundError, NotFoundError):
                if not self.is_local:
                    return memoryview(obstore.get_range(self.objects(), key, start=start, end=stop))
                with open(os.path.join(self.url, key), "rb", buffering=0) as file:
                    file.seek(start)
                    return memoryview(file.read(stop - start))
            return None

        with self.access(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list((map if self.is_local else pool.map)(lambda own: read(*own), ranges))

    def modified(self, key: str) -> float | None:
        """When the object was written, in seconds since 1970, or None if there is none."""
        with (
            self.access(key),
            contextlib.suppress(FileNotFoundError, NotADirectoryError, NotFoundError),
        ):
            if self.is_local:
                return Path(self.url, key).stat().st_mtime
            return obstore.head(self.objects(), key)["last_modified"].timestamp()
        return None

    def put(self, key: str, *parts: Any) -> None:
        """Write buffers, one after another, as one object. Readers see all of it or none."""
        self.require_lease()
        with self.access(key):
            if self.is_local:
                _replace_file(os.path.join(self.url, key), parts)
            else:
                upload(self.url, key, b"".join(parts))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Write a new object. Of several racers with different data exactly one gets True.

        On a disk, readers may see the file before its content.
        """
        self.require_lease()
        with self.access(key), contextlib.suppress(AlreadyExistsError):
            if self.is_local:
                return _create_file(os.path.join(self.url, key), data)
            obstore.put(self.objects(), key, data, mode="create")
            return True
        return bytes(self.get(key) or b"") == data  # a repeated request finds its own first try

    def children(self, needs_folders: bool = True) -> list[str]:
        """Names of the objects and folders directly below, sorted. A folder costs a request."""
        with self.access():
            if self.is_local:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    return sorted(os.listdir(self.url))
                return []
            listing = obstore.list_with_delimiter(self.objects())
            # Some servers go on listing a folder for a while after its last object is deleted.
            folders = [
                *filter(self._has_content, listing["common_prefixes"] if needs_folders else [])
            ]
        paths = [*folders, *(item["path"] for item in listing["objects"] if not is_marker(item))]
        return sorted(posixpath.basename(path) for path in paths)

    def _has_content(self, folder: str) -> bool:
        batches = obstore.list(self.objects(), folder, chunk_size=1)
        return any(not is_marker(item) for batch in batches for item in batch)

    def delete(self, key: str) -> None:
        """Delete an object, or a folder with all below it. Nothing there is no error."""
        self.require_lease()
        path = Path(self.url, key)
        with self.access(key):
            if not self.is_local:
                for batch in obstore.list(self.objects(), prefix=key, chunk_size=1000):
                    self.delete_objects(item["path"] for item in batch)
            elif path.is_dir() and not path.is_symlink():
                return shutil.rmtree(path, ignore_errors=True)
        return self.delete_objects([key])

    def delete_objects(self, keys: Iterable[str]) -> None:
        """The same for plain objects alone, in few requests."""
        self.require_lease()
        with self.access():
            if self.is_local:
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(os.path.join(self.url, key))
            elif keys := list(keys):
                delete_all(self.objects(), keys)


def is_marker(item: ObjectMeta) -> bool:
    """Consoles, mounts and Hadoop stand in for a folder with an object that holds nothing."""
    return not item["size"] or item["path"].endswith("_$folder$")


def _create_file(path: str, data: bytes) -> bool:
    """obstore would make a hard link, which mounted buckets and exFAT lack."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # A job that ends just now may take the folder with it.
    with contextlib.suppress(FileExistsError, FileNotFoundError), open(path, "xb") as file:
        file.write(data)
        return True
    return False


def _replace_file(path: str, parts: Iterable[Any]) -> None:
    """As obstore would, but without joining the parts or waking another thread."""
    staged = f"{path}#{secrets.randbits(63)}"
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    try:
        with open(staged, "xb", buffering=_BUFFER_BYTES) as file:
            file.writelines(parts)
        os.replace(staged, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(staged)
        raise


@lru_cache(maxsize=128)
def bucket_client(url: str, sends: int = 0) -> ObjectStore:
    """For requests that send up to this many bytes. Cached, so that they share connections.

    A request ends when its answer stalls, however long that is. obstore counts the time of sending
    as such a stall, so that is allowed for.
    """
    scheme, _, path = url.partition("://")
    bucket, _, prefix = path.partition("/")
    options: Any = {
        "timeout": timedelta(days=1),
        "read_timeout": timedelta(seconds=_SILENT_SECONDS + sends / _SLOWEST_UPLOAD),
    }
    for name in _CLIENT_OPTIONS:
        if given := os.environ.get(f"{PREFIXES[scheme]}_{name.upper()}"):
            options[name] = given
    retries: RetryConfig = {
        "backoff": {
            "init_backoff": timedelta(seconds=0.1),
            "max_backoff": timedelta(seconds=3),
            "base": 2,
        },
        "max_retries": 10**6,  # time alone sets the limit
        "retry_timeout": timedelta(seconds=config.seconds("store-wait")),
    }
    # Quoted, since a key's # or % is a plain character.
    address = f"{scheme}://{bucket}/{quote(prefix)}"
    return from_url(address, client_options=options, retry_config=retries, **profile_options(url))


def upload(url: str, key: str, content: bytes | Path) -> None:
    """In parts if it is large, so that any size fits and a broken request costs one part."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    part = part_bytes(size)
    # Rounded up to a power of four, so that few clients are made.
    sends = 4 ** math.ceil(math.log(min(size, part), 4)) if size > _SMALL_BYTES else 0
    objects = bucket_client(url, sends) if sends else bucket_client(url)
    obstore.put(objects, key, content, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)


def part_bytes(size: int) -> int:
    return max(_PART_BYTES, math.ceil(size / _MOST_PARTS))


def delete_all(objects: ObjectStore, keys: list[str]) -> None:
    """GCS and Azure answer an absent key with an error, at which obstore drops the other keys."""
    if not _delete(objects, keys) and len(keys) > 1:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(partial(_delete, objects), ([key] for key in keys)))


def _delete(objects: ObjectStore, keys: list[str]) -> bool:
    with contextlib.suppress(FileNotFoundError, NotFoundError):
        obstore.delete(objects, keys)
        return True
    return False
