"""From the name of some weights to a file on this machine."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import torch

from detkit.errors import WeightsError, abridge, suggest
from detkit.files import cache_folder
from detkit.weights.download import download, is_intact, not_downloaded

TORCHVISION_HOME = "https://download.pytorch.org/models"
PUBLISHED = {
    "torchvision/fasterrcnn_resnet50_fpn": "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth",
    "torchvision/fasterrcnn_resnet50_fpn_v2": "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth",
    "torchvision/maskrcnn_resnet50_fpn": "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth",
    "torchvision/maskrcnn_resnet50_fpn_v2": "maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
    "torchvision/keypointrcnn_resnet50_fpn": "keypointrcnn_resnet50_fpn_coco-fc266e95.pth",
}
SUFFIXES = (".safetensors", ".pth", ".pt", ".pkl", ".ckpt", ".bin")
HUB_FILE = "model.safetensors"


def locate(source: str) -> Path:
    """`source` is a file, a URL, a name in PUBLISHED, or a Hugging Face repository."""
    if source.lower().startswith(("http://", "https://")):
        return _from_url(source)
    if source.startswith("hf://"):
        return _from_hub(source.removeprefix("hf://"))
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        files = sorted(file.name for file in path.iterdir() if file.suffix in SUFFIXES)
        raise WeightsError("this is a folder, not a weight file", path, f"name a file in it: {abridge(files)}")
    if source.startswith("torchvision/") and path.suffix not in SUFFIXES:
        return _from_torchvision(source)
    # A mistyped path must not be sent to the hub.
    might_be_a_path = path.suffix in SUFFIXES or (path.parent.is_dir() and path.parent.name != "timm")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not might_be_a_path:
        return _from_hub(source)
    fix = f"give a file, a URL, hf://OWNER/REPOSITORY/FILE or a name; {suggest(source, PUBLISHED)}"
    raise WeightsError("there is no such weight file", path.absolute(), fix)


def _from_torchvision(name: str) -> Path:
    if name not in PUBLISHED:
        raise WeightsError("detkit knows no weights of this name", name, suggest(name, PUBLISHED))
    file = PUBLISHED[name]
    checksum, torchvisions_own = _checksum_in(file), Path(torch.hub.get_dir(), "checkpoints", file)
    if is_intact(torchvisions_own, checksum):
        return torchvisions_own
    return download(f"{TORCHVISION_HOME}/{file}", cache_folder() / "weights" / file, checksum)


def _from_url(source: str) -> Path:
    url, has_checksum, checksum = source.partition("#sha256=")
    try:
        name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]))[-100:]
    except ValueError as error:
        raise WeightsError(f"this is no valid address: {error}", source, "check its spelling") from None
    # Many addresses end in the same name, such as model_final.pkl.
    path = cache_folder() / "weights" / f"{hashlib.sha256(url.encode()).hexdigest()[:8]}_{name}"
    return download(url, path, checksum.lower() if has_checksum else _checksum_in(name))


def _checksum_in(name: str) -> str:
    """PyTorch's published files end in the start of their SHA-256. Digits alone are more likely a date."""
    match = re.search(r"-([0-9a-f]{8,64})\.pth$", name)
    return match[1] if match and not match[1].isdecimal() else ""


def _from_hub(source: str) -> Path:
    """OWNER/REPOSITORY, and perhaps /FILE."""
    parts = source.split("/")
    if len(parts) < 2 or not all(re.fullmatch(r"\w[\w.-]*", part) for part in parts[:2]) or ".." in parts:
        raise WeightsError("this is no Hugging Face repository", source, "write it like hf://OWNER/REPOSITORY/FILE")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    by_hand = cache_folder() / "weights" / repository / (file or HUB_FILE)
    if by_hand.is_file():
        return by_hand
    from huggingface_hub import errors, hf_hub_url  # only now, because most commands need no hub

    try:
        return _hub_download(repository, file)
    except WeightsError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too, and changes libraries
        reason = "the hub cannot be reached" if isinstance(error, errors.LocalEntryNotFoundError) else str(error)
        url = hf_hub_url("OWNER/NAME", file or HUB_FILE).replace("OWNER/NAME", repository)
        raise not_downloaded(url, by_hand, reason.strip().partition("\n")[0]) from None


def _hub_download(repository: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    try:
        return Path(hf_hub_download(repository, file or HUB_FILE))
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise
    files = [name for name in list_repo_files(repository) if name.endswith(SUFFIXES)]
    if file or len(files) != 1:
        what = f"the repository has no {file or HUB_FILE}; its weight files are: {abridge(files) or 'none'}"
        raise WeightsError(what, repository, f"name one, like hf://{repository}/FILE")
    return Path(hf_hub_download(repository, files[0]))
