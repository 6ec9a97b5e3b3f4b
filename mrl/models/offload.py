"""Moves tensors to host memory and back without disturbing the views and buffers that refer to them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keep: Callable[[], Iterable[Tensor]]) -> None:
        """Memory shared with `keep` stays, as fp32 master weights do, which are the model's own."""
        self.tensors, self.keep = tensors, keep
        self.away: list[tuple[UntypedStorage, Tensor]] = []

    def move_out(self) -> None:
        kept = {tensor.untyped_storage().data_ptr() for tensor in self.keep()}
        owners = {tensor.untyped_storage().data_ptr(): tensor for tensor in self.tensors()}
        for address, tensor in owners.items():
            storage = tensor.untyped_storage()
            if address not in kept and storage.nbytes():
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                copy.untyped_storage().copy_(storage)
                storage.resize_(0)
                self.away.append((storage, copy))
        torch.cuda.empty_cache()  # another process can use only what the allocator hands back

    def bring_back(self) -> None:
        while self.away:
            storage, copy = self.away.pop()
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage())
