"""Downloads a file once, whole and checked, however many processes ask for it."""

import base64
import errno
import logging
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, IncompleteRead, responses
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from detkit.errors import WeightsError, without_secrets
from detkit.files import atomic_write, partial_files
from detkit.outputs import checksum
from detkit.progress import progress_bar

log = logging.getLogger(__name__)

ATTEMPTS = 5
FIRST_WAIT = 1  # seconds before the second attempt; each later wait is twice as long
LONGEST_WAIT = 60  # seconds, whatever the server asks for
TIMEOUT = 30  # seconds of silence
CHUNK_BYTES = 256 * 1024
CANNOT_WRITE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)


def download(url: str, path: Path, sha256: str) -> Path:
    """Download `url` to `path` unless an intact copy is there already, and return `path`.

    `sha256` is the start of the file's checksum, or empty if it is not known. A failure raises a
    WeightsError and leaves no partial file.
    """
    if is_intact(path, sha256):  # checked without the lock, so that a read-only cache works
        return path
    if path.is_file():
        log.warning("%s is damaged: its SHA-256 does not start with %s", path, sha256)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not is_intact(path, sha256):  # another process may have downloaded it meanwhile
                for partial, target in partial_files(path.parent).items():
                    if target == path:  # left by a process that was killed
                        partial.unlink()
                retrying(_is_transient)(_download_once, url, path, sha256)
    except HTTPError as error:
        raise status_error(url, path, error.code) from None
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
            raise cache_error(error, path.parent, "DETKIT_CACHE") from None
        reason = getattr(error, "reason", None) or error  # urllib's errors wrap their cause
        raise download_error(url, path, reason) from None
    return path


def is_intact(path: Path, sha256: str) -> bool:
    """Whether a file exists and its checksum starts with `sha256`, which may be empty."""
    if not path.is_file():
        return False
    return not sha256 or checksum(path).startswith(sha256)


def retrying(is_transient: Callable[[BaseException], bool]) -> Retrying:
    """Make a caller that tries a download again, with back-off, after each error that `is_transient`."""
    return Retrying(
        retry=retry_if_exception(is_transient),
        stop=stop_after_attempt(ATTEMPTS),
        wait=_wait,
        before_sleep=_announce_retry,
        reraise=True,
    )


def download_error(
    url: str, path: Path, reason: object, advice: str = "check the address and the network"
) -> WeightsError:
    """Make the error for a failed download, which says where to put the file by hand."""
    fix = f"{advice}; or fetch that file on another machine, and put it at {path}"
    return WeightsError(f"the weights cannot be downloaded: {reason}", url, fix)


def status_error(url: str, path: Path, status: int) -> WeightsError:
    """Make the error for a server that has answered with an HTTP `status`, so the network is not at fault."""
    if _is_busy(status):
        advice = "the server is busy or down, so try again later"
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = "the file needs a login, or its link has expired, so ask for a public link"
        advice += "; for a gated repository of Hugging Face, run hf auth login and write hf://OWNER/REPOSITORY/FILE"
    else:
        advice = "check the address"
    reason = f"the server answers HTTP {status} {responses.get(status, '')}".strip()
    return download_error(url, path, reason, advice)


def cache_error(error: OSError, folder: object, variable: str) -> WeightsError:
    """Make the error for a cache `folder` that cannot be written. The environment `variable` moves it."""
    fix = f"set {variable} to a folder that you can write to, and that has room"
    return WeightsError(f"the weights cannot be saved: {error.strerror}", folder, fix)


def _is_busy(status: int) -> bool:
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


def _is_transient(error: BaseException) -> bool:
    """Whether another attempt may succeed. A machine that is offline is to be told so at once."""
    if isinstance(error, HTTPError):
        return _is_busy(error.code)
    if isinstance(error, URLError):  # while connecting
        return isinstance(error.reason, ConnectionResetError)
    return isinstance(error, IncompleteRead | ConnectionError | TimeoutError)


def _wait(attempt: RetryCallState) -> float:
    """The seconds until the next attempt: the back-off, or more if the server's Retry-After asks for it."""
    seconds = wait_exponential(FIRST_WAIT)(attempt)
    error = attempt.outcome.exception() if attempt.outcome else None
    asked = error.headers.get("Retry-After", "") if isinstance(error, HTTPError) else ""
    if asked.isdecimal():
        seconds = max(seconds, int(asked))
    return min(seconds, LONGEST_WAIT)


def _announce_retry(attempt: RetryCallState) -> None:
    error = attempt.outcome.exception() if attempt.outcome else None
    first_line = without_secrets(str(error)).strip().partition("\n")[0]
    log.warning("the download failed (%s); trying again in %.0f s", first_line, attempt.upcoming_sleep)


def _download_once(url: str, path: Path, sha256: str) -> None:
    log.info("downloading %s", without_secrets(url))
    with urlopen(_request(url), timeout=TIMEOUT) as response, atomic_write(path) as temporary:
        if response.headers.get_content_type() == "text/html":
            raise ValueError("the address gives a web page, not a file")

        _save_body(response, temporary, label=path.name)
        if not is_intact(temporary, sha256):
            raise ValueError(f"the checksum is wrong (SHA-256 {checksum(temporary)}, not {sha256}...)")


def _request(url: str) -> Request:
    """urllib would take a user name and a password for a part of the host's name, so they go into a header."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "detkit"})
    if login:
        user, _, password = login.partition(":")
        encoded = base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")  # not for a host that it redirects to
    return request


def _save_body(response: HTTPResponse, path: Path, label: str) -> None:
    """Write a response's body to `path` with a progress bar, and check that all of it came."""
    total = response.length
    with path.open("wb") as file, progress_bar(label, total=total, unit="B", unit_scale=True) as bar:
        while chunk := response.read(CHUNK_BYTES):
            file.write(chunk)
            bar.update(len(chunk))

    received = path.stat().st_size
    if total is not None and received < total:
        raise ConnectionError(f"the connection closed after {received} of {total} bytes")
