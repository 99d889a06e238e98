"""Finds the file on this machine that a weights setting names, and downloads it if need be."""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import torch

from detkit.cache import cache_path, is_writable
from detkit.errors import WeightsError, abridge, suggest
from detkit.sharing import is_hidden
from detkit.weights.download import (
    CANNOT_WRITE,
    cache_error,
    download,
    download_error,
    is_intact,
    retrying,
    status_error,
)

TORCHVISION_HOME = "https://download.pytorch.org/models"
PUBLISHED = {
    "torchvision/fasterrcnn_resnet50_fpn": "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
    "torchvision/fasterrcnn_resnet50_fpn_v2": "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth",
    "torchvision/maskrcnn_resnet50_fpn": "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth",
    "torchvision/maskrcnn_resnet50_fpn_v2": "maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
    "torchvision/keypointrcnn_resnet50_fpn": "keypointrcnn_resnet50_fpn_coco-fc266e95.pth",
}
SUFFIXES = (".safetensors", ".pth", ".pt", ".pkl", ".ckpt", ".bin", ".onnx")
DEFAULT_HUB_FILE = "model.safetensors"
HUB_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
LOG_IN = "log in with hf auth login, or set HF_TOKEN"


def is_onnx(source: str | Path) -> bool:
    """Whether, by its name, a source is an ONNX file."""
    name = re.split("[?#]", str(source))[0] if "://" in str(source) else str(source)
    return name.lower().endswith(".onnx")


def locate(source: str) -> Path:
    """Find the local file for `source`, downloading it into the cache if need be.

    `source` is a file, a URL, a name in PUBLISHED, or a Hugging Face repository, written as
    OWNER/REPOSITORY or hf://OWNER/REPOSITORY/FILE. Anything else raises a WeightsError.
    """
    if is_hidden(source):
        what = "a part of this address was not stored, since it may be private"
        fix = "give the whole address again, as in model.weights=ADDRESS or model.backbone.weights=ADDRESS"
        raise WeightsError(what, source, fix)
    if source.lower().startswith(("http://", "https://")):
        return _from_url(source)
    if source.startswith("hf://"):
        return _from_hub(source.removeprefix("hf://"))

    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        files = sorted(file.name for file in path.iterdir() if file.suffix in SUFFIXES)
        fix = f"name a file in it: {abridge(files)}"
        raise WeightsError("this is a folder, not a weight file", path, fix)

    if source.startswith("torchvision/") and path.suffix not in SUFFIXES:
        return _from_torchvision(source)
    if _names_a_repository(source, path):
        return _from_hub(source)

    fix = f"give a file, a URL, hf://OWNER/REPOSITORY/FILE or a name; {suggest(source, PUBLISHED)}"
    raise WeightsError("there is no such weight file", path.absolute(), fix)


def _names_a_repository(source: str, path: Path) -> bool:
    """Distinguish OWNER/REPOSITORY from a mistyped path, which must not be sent to the hub."""
    is_in_a_local_folder = path.parent.is_dir() and path.parent.name != "timm"
    if path.suffix in SUFFIXES or is_in_a_local_folder:
        return False
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) is not None


def _from_torchvision(name: str) -> Path:
    if name not in PUBLISHED:
        raise WeightsError("detkit knows no weights of this name", name, suggest(name, PUBLISHED))
    file = PUBLISHED[name]
    checksum = _checksum_in(file)

    in_torch_cache = Path(torch.hub.get_dir(), "checkpoints", file)
    if is_intact(in_torch_cache, checksum):
        return in_torch_cache
    return download(f"{TORCHVISION_HOME}/{file}", cache_path("weights", file), checksum)


def _from_url(source: str) -> Path:
    """Download a URL, which may end in `#sha256=` and the start of the file's checksum."""
    url, separator, given_checksum = source.partition("#sha256=")
    try:
        parts = urlsplit(url)
        is_valid = parts.port != 0 and not re.search(r"\s", url)
    except ValueError:  # its text may quote the password
        is_valid = False
    if not is_valid:
        fix = "check its spelling; write a space as %20, and in a password / as %2F, ? as %3F and # as %23"
        raise WeightsError("this is not a valid URL", re.sub(r"\s", "%20", source), fix)

    name = unquote(parts.path.rpartition("/")[2])
    safe_name = re.sub(r"[^\w.-]", "_", name)[-100:]
    checksum = given_checksum.lower() if separator else _checksum_in(safe_name)

    # Many URLs end in the same name, such as model_final.pkl.
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:8]
    return download(url, cache_path("weights", f"{url_hash}_{safe_name}"), checksum)


def _checksum_in(name: str) -> str:
    """Extract the start of the SHA-256 that ends the names of PyTorch's published files, or ""."""
    match = re.search(r"-([0-9a-f]{8,64})\.pth$", name)
    if match is None or match[1].isdecimal():  # digits alone are more likely a date
        return ""
    return match[1]


def _from_hub(source: str) -> Path:
    """Fetch OWNER/REPOSITORY or OWNER/REPOSITORY/FILE from the Hugging Face Hub."""
    repository, file = _split_hub_source(source)
    placed_by_hand = cache_path("weights", repository, file or DEFAULT_HUB_FILE)
    if placed_by_hand.is_file():
        return placed_by_hand

    # The hub's client raises its HTTP library's errors too, and has changed that library before.
    try:
        return retrying(_is_hub_outage)(_hub_download, repository, file)
    except WeightsError:
        raise
    except Exception as error:
        raise _hub_error(error, repository, file or DEFAULT_HUB_FILE, placed_by_hand) from None


def _is_hub_outage(error: BaseException) -> bool:
    """The hub's client retries by itself, except after a server error in the transfer of the file."""
    from huggingface_hub import errors  # only now, because most commands need no hub

    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code >= 500


def _hub_error(error: Exception, repository: str, file: str, placed_by_hand: Path) -> WeightsError:
    """Turn an error of the hub's client into one with its cause and its fix."""
    from huggingface_hub import constants, errors, hf_hub_url

    page = f"{constants.ENDPOINT}/{repository}"
    # hf_hub_url refuses an invalid repository name, which may be why the download failed.
    url = hf_hub_url("OWNER/NAME", file).replace("OWNER/NAME", repository)
    # When a request fails, the client looks in its cache, and reports only that the file is not there.
    is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
    cause = error.__cause__ if is_uncached else error

    if isinstance(cause, errors.GatedRepoError):
        fix = f"accept its terms on that page, wait until access is granted, and {LOG_IN}"
        return WeightsError(f"the repository {repository} is gated", page, fix)
    if isinstance(cause, errors.RepositoryNotFoundError):
        fix = f"check its spelling; or, if it is private, {LOG_IN}"
        return WeightsError(f"there is no public repository {repository}, nor such a file", page, fix)
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403):
            fix = f"{LOG_IN}, with a token that is valid and may read this repository"
            return WeightsError(f"the hub refuses access (HTTP {status})", page, fix)
        return status_error(url, placed_by_hand, status)
    if isinstance(cause, OSError) and cause.errno in CANNOT_WRITE:
        return cache_error(cause, constants.HF_HUB_CACHE, "HF_HUB_CACHE")

    if is_uncached and constants.HF_HUB_OFFLINE:
        return download_error(url, placed_by_hand, "the hub's client is set offline", "unset HF_HUB_OFFLINE")
    reason = "the hub cannot be reached" if is_uncached else str(error).strip().partition("\n")[0]
    return download_error(url, placed_by_hand, reason)


def _split_hub_source(source: str) -> tuple[str, str]:
    """Split a source into OWNER/REPOSITORY and the file in it, which may be empty."""
    parts = source.split("/")
    names_are_valid = all(re.fullmatch(r"\w[\w.-]*", part) for part in parts[:2])
    if len(parts) < 2 or not names_are_valid or ".." in parts or re.search("[?#]", source):
        fix = f"write it like hf://OWNER/REPOSITORY/FILE; for a private one, {LOG_IN}"
        raise WeightsError("this is not a Hugging Face repository", f"hf://{source}", fix)
    return "/".join(parts[:2]), "/".join(parts[2:])


def _hub_download(repository: str, file: str) -> Path:
    """Download `file`; or without one, DEFAULT_HUB_FILE or the repository's only weight file."""
    from huggingface_hub import constants, errors, hf_hub_download, list_repo_files

    wanted = file or DEFAULT_HUB_FILE
    is_chosen = any(os.environ.get(name) for name in HUB_CACHE_VARIABLES)
    if not is_chosen and not is_writable(Path(constants.HF_HUB_CACHE)) and not constants.HF_HUB_OFFLINE:
        return _without_hub_cache(repository, wanted)
    try:
        return Path(hf_hub_download(repository, wanted))
    except errors.LocalEntryNotFoundError:
        raise  # the hub cannot be reached
    except errors.EntryNotFoundError:
        pass  # the repository is there, but lacks this file

    weight_files = [name for name in list_repo_files(repository) if name.endswith(SUFFIXES)]
    if file or len(weight_files) != 1:
        found = abridge(weight_files) or "none"
        what = f"the repository has no {wanted}; its weight files are: {found}"
        raise WeightsError(what, repository, f"name one, like hf://{repository}/FILE")
    return Path(hf_hub_download(repository, weight_files[0]))


def _without_hub_cache(repository: str, file: str) -> Path:
    """Another `cache_dir` for the hub's client would not do: its Xet transfers write into the home too."""
    from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return Path(cached)
    try:
        return download(hf_hub_url(repository, file), cache_path("weights", repository, file), sha256="")
    except WeightsError as error:  # only the hub's client can log in, or list a repository's files
        fix = f"{constants.HF_HUB_CACHE} is read-only, so set HF_HOME to a writable folder; or {error.fix}"
        raise WeightsError(error.what, error.where, fix) from None
