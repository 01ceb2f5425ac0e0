"""Opening a model file."""

from gpunn import storage
from gpunn.backends import get_backend
from gpunn.errors import check_choice
from gpunn.network import Network
from gpunn.storage import PathLike


def load(path: PathLike, device: str = "auto") -> Network:
    """Give back what was saved at `path`, on `device`. Nothing in the file is executed."""
    backend = get_backend(device)
    with storage.reading(path) as contents:
        check_choice("its kind", contents.header["kind"], ("network",))
        return Network.from_contents(contents, backend)
