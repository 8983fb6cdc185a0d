"""MNIST, in the IDX format."""

import math
from pathlib import Path

import numpy as np

from perturbax.errors import InputError
from perturbax.models.datasets._files import PathLike, find, read_bytes

_SOURCE = "Get it from http://yann.lecun.com/exdb/mnist/ or a mirror of it."


def read_mnist(where: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Read MNIST's training set, in the IDX format.

    Args:
        where: The folder that holds the images' and the labels' files, or one of the two.

    Returns:
        Images, `uint8[n, 28, 28]`, and labels from 0 to 9, `uint8[n]`.
    """
    folder = Path(where).expanduser()
    folder = folder.parent if folder.is_file() else folder
    arrays = []
    for kind, ndim in ("images", 3), ("labels", 1):
        # Some archive tools unpack the files under the second spelling.
        names = [f"train-{kind}{joint}idx{ndim}-ubyte" for joint in "-."]
        arrays.append(_read_idx(find(folder, names, _SOURCE), ndim))
    images, labels = arrays
    if len(images) != len(labels):
        raise InputError(f"{folder} has {len(images)} images but {len(labels)} labels. {_SOURCE}")
    return images, labels


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    data = read_bytes(path)
    start = 4 + 4 * ndim
    if len(data) < start or data[:4] != bytes([0, 0, 8, ndim]):
        raise InputError(f"{path} is not an IDX file of bytes with {ndim} axes. {_SOURCE}")
    shape = np.frombuffer(data, ">u4", ndim, 4).tolist()
    if len(data) - start != math.prod(shape):
        raise InputError(
            f"{path} should hold {math.prod(shape)} values but holds {len(data) - start}. {_SOURCE}"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
