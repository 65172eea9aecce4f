"""Bringing the cached copy of a run up to date with its bucket."""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..manifest import MANIFEST
from .client import OUTAGE_SECONDS, PARALLEL_REQUESTS, Bucket
from .layout import artifact_of, is_always_needed, is_manifest, local_names
from .locations import BucketPath, cache_folder


def download_all(bucket: Bucket, root: Path, names: Iterable[str]) -> None:
    """Copy these objects to the same names below `root`, several at a time."""
    scratch = cache_folder() / "downloads"
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(lambda name: bucket.download(name, root / name, scratch), names))


def fetch(path: Path) -> bool:
    """Download a file of a cached run. Say whether the path belongs to such a run."""
    if place := BucketPath.of_run_file(path):
        Bucket(place, OUTAGE_SECONDS).download("", path, cache_folder() / "downloads")
    return place is not None


def drop_stale(root: Path, listed: dict[str, str], known: dict[str, str]) -> None:
    """Delete the local files that the bucket lacks, or whose ETags are no longer the `known` ones."""
    for name in local_names(root):
        artifact = artifact_of(name)
        if artifact and f"{artifact}/{MANIFEST}" not in listed:
            shutil.rmtree(root / artifact, ignore_errors=True)
        elif name not in listed or listed[name] != known.get(name):
            (root / name).unlink()


def fetch_outline(bucket: Bucket, root: Path, listed: dict[str, str]) -> None:
    """Download the manifests and the other small files that the local copy lacks."""
    missing = [name for name in listed if is_always_needed(name) and not (root / name).is_file()]
    download_all(bucket, root, filter(is_manifest, missing))
    # An artifact's folder must not appear without its manifest.
    others = (name for name in missing if not is_manifest(name))
    download_all(
        bucket, root, (name for name in others if not (at := artifact_of(name)) or (root / at).is_dir())
    )
