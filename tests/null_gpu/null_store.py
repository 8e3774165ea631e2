"""The store of a job whose other ranks do not exist."""

import torch.distributed as dist

_NCCL_ID = bytes(128)


class StoreWithEveryId(dist.Store):
    """Supplies the NCCL id of each communicator that another rank would have created."""

    def __init__(self):
        super().__init__()
        self._known = dist.HashStore()

    def get(self, key):
        return _NCCL_ID if self._is_anothers(key) else self._known.get(key)

    def wait(self, keys, *timeout):
        self._known.wait([key for key in keys if not self._is_anothers(key)], *timeout)

    def set(self, key, value):
        self._known.set(key, value)

    def add(self, key, amount):
        return self._known.add(key, amount)

    def check(self, keys):
        return self._known.check(keys)

    def delete_key(self, key):
        return self._known.delete_key(key)

    def clone(self):
        return self

    def _is_anothers(self, key):
        return key.startswith("collectives") and not self.check([key])
