"""IDX files, the format of MNIST, and .npz archives."""

import math
import re
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np

from gpunn.data.files import naming, unpacked
from gpunn.data.table import listed

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_ARRAY_BYTES = 1 << 35
DEFLATE_RATIO = 1032  # the most that gzip or zip can shrink anything
READ_BYTES = 1 << 24
Pair = tuple[np.ndarray, np.ndarray]


def read_idx(path: Path) -> np.ndarray:
    with naming(path), path.open("rb") as packed, unpacked(packed) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES or not 1 <= magic[3] <= 8:
            raise ValueError("it is not an IDX file")
        dtype = np.dtype(IDX_TYPES[magic[2]])
        shape = [int.from_bytes(file.read(4)) for _ in range(magic[3])]
        size = _checked_size(shape, dtype, path.stat().st_size)
        data = bytearray()  # grows with what is there, not with what the header claims
        while len(data) <= size and (part := file.read(READ_BYTES)):
            data += part
        if len(data) != size or not size:
            raise ValueError(f"its data does not match its header's shape, {tuple(shape)}; fetch it again")
        return np.frombuffer(data, dtype).reshape(shape)


def read_idx_folder(folder: Path) -> dict[str, Pair]:
    """The images and labels of the parts "train" and "test", as far as the folder has them."""
    parts = {}
    for part, prefix in (("train", "train"), ("test", "t10k|test")):
        images, labels = (_find(folder, prefix, content) for content in ("images", "labels"))
        if images and labels:
            parts[part] = X, y = read_idx(images), read_idx(labels)
            if len(X) != len(y):
                raise ValueError(f"{str(images)!r} has {len(X)} images but {str(labels)!r} {len(y)} labels")
        elif found := images or labels:
            raise ValueError(f"{str(found)!r} has no partner; the folder needs both images and labels")
    if not parts:
        raise ValueError(
            f"the folder {str(folder)!r} has no IDX files, such as train-images-idx3-ubyte.gz and "
            "train-labels-idx1-ubyte.gz; for a table, name its file"
        )
    return parts


def _find(folder: Path, prefix: str, content: str) -> Path | None:
    pattern = re.compile(rf"(.*[-_])?({prefix})[-_]{content}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
    found = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name) and path.is_file())
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        names = listed([path.name for path in found])
        raise ValueError(f"{str(folder)!r} holds several data sets ({names}); give each its own folder")
    return found[0] if found else None


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The archive's arrays, by their names in lower case. Nothing is unpickled."""
    arrays = {}
    with naming(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            key = name.removesuffix(".npy").lower()
            if re.fullmatch(r"[xy](_train|_test)?", key):
                arrays[key] = _read_member(archive, name, path.stat().st_size)
        if not arrays.keys() & {"x", "x_train"}:
            raise ValueError("it has no array X; write it with np.savez(path, X=X, y=y)")
    return arrays


def _read_member(archive: zipfile.ZipFile, name: str, file_bytes: int) -> np.ndarray:
    npy = np.lib.format
    try:
        with archive.open(name) as file:
            read_header = (
                npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
            )
            shape, _, dtype = read_header(file)
            if dtype.hasobject or not shape:
                raise ValueError(f"{name} is not an array of numbers or text; convert it with astype()")
            _checked_size(list(shape), dtype, file_bytes)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
    except (RuntimeError, OSError, SyntaxError, TokenError) as error:  # what damage raises in those readers
        raise ValueError(f"{name} is damaged ({error})") from error


def _checked_size(shape: list[int], dtype: np.dtype, file_bytes: int) -> int:
    size = math.prod(shape) * dtype.itemsize
    if size > DEFLATE_RATIO * file_bytes:
        raise ValueError(f"its header claims {size:,} bytes, more than the file can hold; it is damaged")
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"it holds {size:,} bytes and the limit is {MAX_ARRAY_BYTES >> 30} GiB; split it")
    return size
