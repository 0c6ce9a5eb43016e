"""Files of the Hugging Face hub. What is in its cache is used without asking the network."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from tokenrail.errors import HubError, describe

logger = logging.getLogger("tokenrail")

_ASKING_SECONDS = 2
# Once the hub has failed to answer about a cached model, this process does not wait for it again.
_is_unreachable = False


class Access(NamedTuple):
    """Which revision to read, with whose token, and into which cache."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def options(self) -> dict[str, Any]:
        """Those that are set, as the hub's client and transformers take them."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def __repr__(self) -> str:
        return f"Access({self.revision!r})"


def snapshot(repo: str, access: Access) -> Path | None:
    """The cache's folder for this revision, which is named after its commit."""
    from huggingface_hub import constants

    revision, cache = access.revision, Path(access.cache_dir or constants.HF_HUB_CACHE)
    folder = Path(cache.expanduser(), "--".join(["models", *repo.split("/")]))
    try:
        commit = (folder / "refs" / (revision or "main")).read_text().strip()
    except (OSError, ValueError):
        commit = revision or ""
    found = folder / "snapshots" / commit
    return found if commit.isalnum() and found.is_dir() else None


def is_cached(repo: str, filename: str, access: Access) -> bool:
    folder = snapshot(repo, access)
    return folder is not None and (folder / filename).is_file()


def download(repo: str, filename: str, access: Access) -> Path:
    """The file in the cache, which is fetched if need be. The hub's own errors pass."""
    import huggingface_hub

    if folder := snapshot(repo, access):
        if (folder / filename).is_file():
            return folder / filename
        # All files of a model must come from one commit.
        access = access._replace(revision=folder.name)
    return Path(huggingface_hub.hf_hub_download(repo, filename, **access.options()))


def find(repo: str, filename: str, access: Access) -> Path | None:
    """The file in the cache, which is fetched if need be, or None if there is no such file.

    It is None too if the hub knows no such model, which is for the caller to report, and if it may
    not be asked. A download that fails raises HubError.
    """
    from huggingface_hub import constants, errors

    if is_cached(repo, filename, access):
        return download(repo, filename, access)
    if constants.HF_HUB_OFFLINE:
        return None
    folder = snapshot(repo, access)
    try:
        if folder and not _may_have(repo, filename, access._replace(revision=folder.name)):
            return None
        return download(repo, filename, access)
    except errors.GatedRepoError:
        raise HubError(
            f"{repo} is gated, and the hub refused access. Accept its terms on its page, and then "
            "run `hf auth login` or give a token in model_kwargs."
        ) from None
    except (
        errors.RemoteEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.HFValidationError,
    ):
        return None
    except transfer_errors() as error:
        if _is_not_found(error) or _is_not_found(error.__cause__):
            return None
        cause = describe(error.__cause__ or error)[:400].rstrip(".")
        raise HubError(
            f"Cannot load model {repo!r}, as the hub did not give its {filename}: {cause}. Check "
            "the name, the network and the cache's folder, or give a local path."
        ) from error


def transfer_errors() -> tuple[type[Exception], ...]:
    """What the network, the hub and the disk may raise."""
    from huggingface_hub import errors

    # Versions of the hub's client use different HTTP libraries, and Xet raises RuntimeError.
    http_error = errors.HfHubHTTPError.__bases__[0]
    return OSError, http_error, errors.XetDownloadError, RuntimeError


def _is_not_found(error: BaseException | None) -> bool:
    """Whether it is a bare 404, as a mirror gives in place of the hub's own codes."""
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _may_have(repo: str, filename: str, access: Access) -> bool:
    """Whether it is worth trying to download another file of a model that is in the cache.

    A download retries for half a minute, which is too long for a file that may not exist.
    """
    global _is_unreachable
    import huggingface_hub as hub

    cache = Path(access.cache_dir).expanduser() if access.cache_dir else None
    known = hub.try_to_load_from_cache(repo, filename, cache, access.revision)
    if known is hub._CACHED_NO_EXIST or _is_unreachable:
        return False
    try:
        url = hub.hf_hub_url(repo, filename, revision=access.revision)
        hub.get_hf_file_metadata(url, token=access.token, timeout=_ASKING_SECONDS)
    except hub.errors.EntryNotFoundError:
        # Trying to download it makes the cache remember that.
        return True
    except transfer_errors() as error:
        if _is_not_found(error):
            return False
        _is_unreachable = not isinstance(error, hub.errors.HfHubHTTPError)
        logger.warning(
            "The hub did not say whether %s has a %s (%.200s), so only what is cached is used.",
            repo,
            filename,
            describe(error),
        )
        return False
    return True
