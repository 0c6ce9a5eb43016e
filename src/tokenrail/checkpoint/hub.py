"""Files of the Hugging Face hub. What is in its cache is used without asking the network."""

from pathlib import Path

_ASKING_SECONDS = 2
# Once the hub has failed to answer about a cached model, this process does not wait for it again.
_is_unreachable = False


def snapshot(repo: str, revision: str | None) -> Path | None:
    """The cache's folder for this revision, which is named after its commit."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    try:
        commit = (folder / "refs" / (revision or "main")).read_text().strip()
    except (OSError, ValueError):
        commit = revision or ""
    found = folder / "snapshots" / commit
    return found if commit.isalnum() and found.is_dir() else None


def is_cached(repo: str, filename: str, revision: str | None) -> bool:
    folder = snapshot(repo, revision)
    return folder is not None and (folder / filename).is_file()


def download(repo: str, filename: str, revision: str | None) -> Path:
    import huggingface_hub

    if folder := snapshot(repo, revision):
        if (folder / filename).is_file():
            return folder / filename
        # All files of a model must come from one commit.
        revision = folder.name
    return Path(huggingface_hub.hf_hub_download(repo, filename, revision=revision))


def find(repo: str, filename: str, revision: str | None) -> Path | None:
    """None whatever keeps the file away. The caller reports that if it cannot do without."""
    try:
        folder = snapshot(repo, revision)
        if folder and not (folder / filename).is_file() and not _may_have(repo, filename, folder):
            return None
        return download(repo, filename, revision)
    except Exception:
        return None


def _may_have(repo: str, filename: str, folder: Path) -> bool:
    """A download retries for half a minute, which is too long for a file that may not exist."""
    global _is_unreachable
    import huggingface_hub as hub

    known = hub.try_to_load_from_cache(repo, filename, revision=folder.name)
    if known is hub._CACHED_NO_EXIST or _is_unreachable:
        return False
    try:
        url = hub.hf_hub_url(repo, filename, revision=folder.name)
        hub.get_hf_file_metadata(url, timeout=_ASKING_SECONDS)
    except hub.errors.EntryNotFoundError:
        # Trying to download it makes the cache remember that.
        return True
    except Exception as error:
        _is_unreachable = not isinstance(error, hub.errors.HfHubHTTPError)
        return False
    return True
