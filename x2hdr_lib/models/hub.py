"""One file from the Hugging Face hub, and failures that name their true cause.

A repository stays at the revision that the cache first saw. If each file followed the newest commit, any edit of the
model's page would leave the cache in two halves, and neither would work offline.
"""

from functools import cache
from pathlib import Path


@cache
def cached_revision(ref: Path) -> str:
    return ref.read_text().strip()


def download(repository: str, name: str) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download  # slow to import, and most runs need no hub

    ref = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"), "refs", "main")
    try:
        return Path(hf_hub_download(repository, name, revision=cached_revision(ref) if ref.is_file() else None))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        # The library reports most refusals as a file that is missing from the cache, with the refusal as its cause.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.GatedRepoError):
            advice = f"accept its licence at https://huggingface.co/{repository}, then run `hf auth login`"
            raise PermissionError(f"{repository} is gated: {advice}") from error
        if isinstance(cause, errors.RevisionNotFoundError):
            raise OSError(f"{repository} no longer has the revision that is in the cache: delete {ref}") from error
        if isinstance(cause, errors.OfflineModeIsEnabled):
            raise ConnectionError(f"{name} of {repository} is not in the cache, and HF_HUB_OFFLINE is set") from error
        if not isinstance(cause, errors.HfHubHTTPError):
            raise ConnectionError(f"cannot download {repository}: check the network, or use a local copy") from error
        status = cause.response.status_code
        if status == 404 and not isinstance(cause, errors.RepositoryNotFoundError):
            raise FileNotFoundError(f"{repository} has no {name}") from error
        if status == 403:
            advice = "let your token read gated repositories, at https://huggingface.co/settings/tokens"
            raise PermissionError(f"the hub refused {repository} (HTTP 403): {advice}") from error
        advice = "try again later" if status == 429 or status >= 500 else "check the name, or run `hf auth login`"
        raise OSError(f"the hub refused {repository} (HTTP {status}): {advice}") from error
    except OSError:
        raise
    except Exception as error:  # the hub's transports have error types of their own
        advice = "run again. Finished files are kept, and this one starts from its beginning"
        raise OSError(f"the download of {name} broke off ({error}): {advice}") from error
