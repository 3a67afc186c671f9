"""Finds the files behind a path, tells their formats, and lists the tensors that they hold."""

import re
from pathlib import Path, PureWindowsPath

from tensact.backends.checkpoints import numpy_files, safetensors
from tensact.backends.checkpoints.file_set import FileSet
from tensact.backends.checkpoints.files import SourceFile, brief, refusal
from tensact.backends.checkpoints.stored import Stored
from tensact.backends.system.paths import MissingFile, naming_errors

_HEAD_BYTES = 256
_INDEX = ".safetensors.index.json"
_ONE_OF_MANY = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$")
# Files that are often mistaken for a checkpoint: how each starts, and what to tell the user.
_IMPOSTORS = {
    rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)": (
        "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
    ),
    rb"(?i)\s*<(!doctype|html|\?xml)": "it is a web page, perhaps from a failed download",
    rb"\x80[\x02-\x05]": "it is a pickle, which is never loaded; convert it to safetensors",
    rb"GGUF": "it is a GGUF file; convert it to safetensors",
    rb"\x1f\x8b": "it is compressed by gzip; unpack it first",
    rb"\Z": "it is empty",
}


def locate(path: Path) -> Path:
    """The file that `path` stands for, which differs if it is a folder."""
    with naming_errors("load", path):
        return _checkpoint_in(path) if path.is_dir() else path


def scan(path: Path, files: FileSet) -> list[Stored]:
    """Every tensor of the file at `path`, with all headers checked."""
    file = files.open(path)
    file.watch(files.pause)
    head = file.read(0, _HEAD_BYTES)
    if safetensors.looks_like(head):
        return safetensors.scan(file)
    if head.startswith(numpy_files.NPY_MAGIC):
        return numpy_files.scan_npy(file)
    if head.startswith(numpy_files.ZIP_MAGICS):
        return numpy_files.scan_npz(file)
    _refuse_impostor(file, head)
    if path.suffix.lower() == ".json":
        return _scan_index(file, files)
    raise _unknown(file, head, "a safetensors, .npy or .npz file")


def _refuse_impostor(file: SourceFile, head: bytes) -> None:
    for pattern, cause in _IMPOSTORS.items():
        if re.match(pattern, head):
            raise refusal(file.path, cause)


def _unknown(file: SourceFile, head: bytes, expected: str) -> Exception:
    if file.size < 10:
        return refusal(file.path, f"it is truncated: it has only {file.size} bytes")
    return refusal(file.path, f"it is not {expected}: it starts with {head[:16]!r}")


def _checkpoint_in(folder: Path) -> Path:
    names = sorted(each.name for each in folder.iterdir() if not each.name.startswith("."))
    for usual in ("model.safetensors", f"model{_INDEX}"):
        if usual in names:
            return folder / usual
    found = [name for name in names if name.endswith(_INDEX)] or [
        name for name in names if name.endswith(".safetensors")
    ]
    if not found:
        pickled = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
        hint = f"; {pickled[0]} is likely a pickle, which is never loaded" if pickled else ""
        raise MissingFile(f"load: {folder}: the folder has no .safetensors file or index{hint}")
    if shard := next(filter(_ONE_OF_MANY.search, found), None):
        raise MissingFile(f"load: {folder}: {shard} is a shard, but model{_INDEX} is missing")
    if len(found) > 1:
        raise refusal(folder, f"it has several checkpoints; name one of {brief(found)}")
    return folder / found[0]


def _scan_index(index: SourceFile, files: FileSet) -> list[Stored]:
    weight_map = safetensors.parse_json(index, "text", 0, index.size).get("weight_map")
    if not isinstance(weight_map, dict) or any(type(x) is not str for x in weight_map.values()):
        raise refusal(index.path, "it is no index: it has no weight_map from tensors to file names")
    paths = {shard: _shard_path(index, shard) for shard in dict.fromkeys(weight_map.values())}
    # All are opened before any is read, so that a save has the least time to come between them.
    shards = [_open_shard(index, path, files) for path in dict.fromkeys(paths.values())]
    files.require_one_version(shards)
    found: dict[str, Stored] = {}
    for file in shards:
        file.watch(files.pause)
        for stored in _scan_shard(file):
            listed = weight_map.get(stored.name)
            if listed is None or paths[listed] != file.path:
                claim = "does not list it" if listed is None else f"puts it in {brief(listed)}"
                raise refusal(stored.where, f"{index.path.name} {claim}")
            found[stored.name] = stored
    for name, shard in weight_map.items():
        if name not in found:
            raise refusal(paths[shard], f"it lacks {brief(name)}, which {index.path.name} lists")
    return [found[name] for name in weight_map]


def _shard_path(index: SourceFile, shard: str) -> Path:
    """Checks the name and not where it leads, since a model hub's cache is made of links."""
    name = PureWindowsPath(shard)  # It knows both separators, and drives.
    if name.anchor or ".." in name.parts:
        raise refusal(index.path, f"the shard name {brief(shard)} leaves the folder")
    if not name.parts or not shard.isprintable():
        raise refusal(index.path, f"the shard name {brief(shard)} is not a file name")
    return index.path.parent.joinpath(*name.parts)


def _open_shard(index: SourceFile, path: Path, files: FileSet) -> SourceFile:
    try:
        return files.open(path)
    except MissingFile:
        raise MissingFile(f"load: {path}: this shard of {index.path.name} is missing") from None


def _scan_shard(file: SourceFile) -> list[Stored]:
    head = file.read(0, _HEAD_BYTES)
    if not safetensors.looks_like(head):
        _refuse_impostor(file, head)
        raise _unknown(file, head, "a safetensors file")
    return safetensors.scan(file)
