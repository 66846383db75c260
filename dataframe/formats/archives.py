"""Extracts zipped datasets into the cache directory."""

import hashlib
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from feedframe.dataframe.formats.dataset_splits import find_split_name
from feedframe.dataframe.formats.files import make_absolute
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, StrPath, get_cache_directory
from feedframe.ops.log import logger

MAX_MEMBER_COUNT = 2_000_000
MAX_COMPRESSION_RATIO = 100
"""Applies to the archive as a whole, once its extracted size exceeds `_RATIO_EXEMPT_BYTES`."""

_RATIO_EXEMPT_BYTES = 256 * MIB
_MAX_PATH_DEPTH = 32
_ENCRYPTED_FLAG = 0x1


def get_extraction_directory() -> Path:
    return make_absolute(get_cache_directory() / "datasets")


def resolve_archive_path(path: StrPath) -> Path:
    """Return `path` as an absolute path. A .zip file, or a path into one, maps to its extracted copy."""
    source = make_absolute(path)
    for archive in (source, *source.parents):
        if archive.suffix.lower() == ".zip" and os.path.isfile(archive):  # noqa: PTH113
            directory = _extract_archive(archive)
            return _skip_wrapper_directory(directory) if archive == source else directory / source.relative_to(archive)
    return source


def _skip_wrapper_directory(directory: Path) -> Path:
    """Return the only child of `directory` unless it is a split, so that it does not count as search depth."""
    children = [child for child in directory.iterdir() if not child.name.startswith(".")]
    is_wrapper = len(children) == 1 and children[0].is_dir() and not find_split_name([children[0].name])
    return children[0] if is_wrapper else directory


def _extract_archive(path: Path) -> Path:
    """Extract `path` unless it is cached. The cache key hashes each member's name, size and CRC."""
    try:
        # macOS writes UTF-8 names without setting the flag that declares them.
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            listing = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
            key = hashlib.sha256(repr((path.stem, listing)).encode()).hexdigest()[:16]
            target = get_extraction_directory() / key / path.stem
            if not target.is_dir():
                _extract_members(path, archive, target)
    except UnicodeDecodeError:
        raise InputError(f"{path}: a member's name is not UTF-8; extract the archive manually") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InputError(f"{path}: not a valid zip archive, or truncated: {error}") from None
    return target


def _extract_members(path: Path, archive: zipfile.ZipFile, target: Path) -> None:
    target.parent.parent.mkdir(parents=True, exist_ok=True)
    _validate_size(path, archive.infolist(), shutil.disk_usage(target.parent.parent).free)
    members = [(member, _validate_member(path, member)) for member in archive.infolist()]
    logger.info("Extracting %s into %s", path, target)
    with tempfile.TemporaryDirectory(".partial", ".", target.parent.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "content")
        staging_directory.mkdir()
        for member, parts in members:
            if member.filename.endswith(("/", "\\")) or "__MACOSX" in parts:
                continue
            output_path = staging_directory.joinpath(*parts)
            try:
                output_path.parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the declared size, so a false declaration cannot exceed the limits.
                with archive.open(member) as source, output_path.open("xb") as output:
                    shutil.copyfileobj(source, output)
            except FileExistsError, NotADirectoryError:
                raise InputError(f"{path}: the member {member.filename!r} collides with another member") from None
        target.parent.mkdir(exist_ok=True)
        try:
            staging_directory.rename(target)
        except OSError:
            if not target.is_dir():  # Otherwise another process finished first.
                raise


def _validate_size(path: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    if len(members) > MAX_MEMBER_COUNT:
        raise InputError(f"{path}: its {len(members):,} members exceed the limit of {MAX_MEMBER_COUNT:,}")
    total_bytes = sum(member.file_size for member in members)
    if total_bytes > max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise InputError(
            f"{path}: it expands to {total_bytes:,} bytes, above the limit of {MAX_COMPRESSION_RATIO} times "
            "its size; if you trust it, extract it manually"
        )
    if total_bytes > free_bytes:
        raise InputError(
            f"{path}: it expands to {total_bytes:,} bytes, but {get_extraction_directory()} has "
            f"{free_bytes:,} free; set FEEDFRAME_CACHE to a directory on a larger disk"
        )


def _validate_member(path: Path, member: zipfile.ZipInfo) -> tuple[str, ...]:
    """Return the components of the relative path of `member`, or raise if it cannot be extracted safely."""
    name = PureWindowsPath(member.filename)  # Accepts both separators, and recognizes drives.
    if (name.anchor and not member.is_dir()) or ".." in name.parts:
        cause = "has a path outside the archive"
    elif len(name.parts) > _MAX_PATH_DEPTH:
        cause = f"is nested deeper than the limit of {_MAX_PATH_DEPTH} directories"
    elif stat.S_ISLNK(member.external_attr >> 16):
        cause = "is a symbolic link"
    elif member.flag_bits & _ENCRYPTED_FLAG:
        cause = "is encrypted"
    elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        cause = f"uses compression method {member.compress_type}, not Deflate"
    else:
        return name.parts
    raise InputError(f"{path}: cannot extract the member {member.filename[:200]!r}, which {cause}")
