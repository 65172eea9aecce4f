"""Pushing an exported model to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ....storage import UserError, first_line


@contextmanager
def _explained(repository: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client has errors of many kinds.
        raise UserError(f"Cannot push to {repository}: {first_line(error)}\n{cure}") from error


def open_repository(name: str, public: bool) -> str:
    """Create the repository, and return its full name. One that exists already keeps its visibility."""
    from huggingface_hub import HfApi

    with _explained(name, "Give it as owner/name, and set HF_TOKEN to a token that may write there."):
        return HfApi().create_repo(name, private=not public, exist_ok=True).repo_id


def push(folder: Path, repository: str, message: str, kept_at: str) -> None:
    """Upload a model's folder as one commit. `kept_at` is where the user has the model if that fails."""
    from huggingface_hub import HfApi

    with _explained(repository, f"The model is in {kept_at}. Push it from there with `hf upload`."):
        HfApi().upload_folder(repo_id=repository, folder_path=folder, commit_message=message)
