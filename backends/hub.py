"""Files from a folder or from the hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    IncompleteSnapshotError,
    RepositoryNotFoundError,
)
from tqdm.auto import tqdm

from schemas.errors import SetupError, first_line


def fetch(source: str, patterns: list[str], *, show_progress: bool = False) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise SetupError("it is a file; name the folder that holds config.json")
    # The hub's own bar counts bytes only on a terminal, so a container's log would show nothing.
    bar = tqdm if show_progress else None
    # A `*` matches slashes too, and subfolders often hold the same files in other formats.
    subfolders = None if any("/" in pattern for pattern in patterns) else "*/*"
    try:
        folder = snapshot_download(
            source, allow_patterns=patterns, ignore_patterns=subfolders, tqdm_class=bar
        )
        return Path(folder)
    except IncompleteSnapshotError as error:
        # Offline. A cache that transformers filled lacks only files that it has no use for.
        return Path(error.snapshot_path)
    except GatedRepoError as error:
        raise SetupError("it is gated; accept its terms on the hub and set HF_TOKEN") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise SetupError("there is no such folder, and no such public model on the hub") from error
    except OSError as error:
        raise SetupError(
            f"it is not a folder or a cached model, and the download failed: {first_line(error)}"
        ) from error
