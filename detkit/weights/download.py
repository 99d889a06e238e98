"""Downloads a file once, whole and checked, however many processes ask for it."""

import glob
import hashlib
import logging
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from detkit.errors import WeightsError
from detkit.files import atomic_write

log = logging.getLogger(__name__)
ATTEMPTS = 3
TIMEOUT = 30  # seconds of silence


def download(url: str, path: Path, sha256: str) -> Path:
    """`path`, filled from `url` unless it is there already. `sha256` is how its checksum starts, or empty."""
    if is_intact(path, sha256):  # without the lock, so that a read-only cache works
        return path
    if path.is_file():
        log.warning("%s is damaged: its SHA-256 does not start with %s", path, sha256)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not is_intact(path, sha256):
                for left_by_a_killed_process in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
                    left_by_a_killed_process.unlink()
                _download_patiently(url, path, sha256)
    except (OSError, HTTPException, ValueError) as error:
        raise not_downloaded(url, path, getattr(error, "reason", None) or error) from None
    return path


def is_intact(path: Path, sha256: str) -> bool:
    return path.is_file() and (not sha256 or _checksum(path).startswith(sha256))


def not_downloaded(url: str, path: Path, reason: object) -> WeightsError:
    fix = f"check the address and the network; or fetch that file on another machine, and put it at {path}"
    return WeightsError(f"the weights cannot be downloaded: {reason}", url, fix)


def _download_patiently(url: str, path: Path, sha256: str) -> None:
    for _ in range(ATTEMPTS - 1):
        try:
            return _download(url, path, sha256)
        except (IncompleteRead, ConnectionError, TimeoutError) as error:
            log.warning("the download broke off (%s); trying again", error)
    return _download(url, path, sha256)


def _download(url: str, path: Path, sha256: str) -> None:
    log.info("downloading %s", url)
    request = Request(url, headers={"User-Agent": "detkit"})
    with urlopen(request, timeout=TIMEOUT) as response, atomic_write(path) as temporary:
        if response.headers.get_content_type() == "text/html":
            raise ValueError("the address gives a web page, not a file")
        total = response.length
        with temporary.open("wb") as file, tqdm(desc=path.name, total=total, unit="B", unit_scale=True) as bar:
            while chunk := response.read(1 << 18):
                bar.update(file.write(chunk))
        if total is not None and (size := temporary.stat().st_size) < total:
            raise ConnectionError(f"the connection closed after {size} of {total} bytes")
        if not is_intact(temporary, sha256):
            raise ValueError(f"the checksum is wrong (SHA-256 {_checksum(temporary)}, not {sha256}...)")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
