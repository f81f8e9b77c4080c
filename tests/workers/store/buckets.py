"""Object stores in memory, which refuse to delete in the ways that real ones do."""

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class Bucket(MemoryFileSystem):
    """A store that is no folder. Each kind keeps its files apart from `memory://`."""

    def __init_subclass__(cls):
        cls.store = {}
        cls.pseudo_dirs = [""]
        fsspec.register_implementation(cls.protocol, cls, clobber=True)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))


class Silent(Bucket):
    """Reports success, as s3fs does when S3 refuses every file of a request."""

    protocol = "silent"

    def rm(self, path, recursive=False):
        pass


class Refusing(Bucket):
    protocol = "refusing"

    def rm(self, path, recursive=False):
        raise PermissionError("Access Denied")


class Away(Bucket):
    protocol = "away"

    def rm(self, path, **options):
        raise ConnectionError("no route")

    ls = find = rm
