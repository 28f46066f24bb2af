"""Spreads work on whole matrices over the processes, so that each matrix is worked on by one of them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import distributed

from .utils import logging


logger = logging.get_logger(__name__)

# From a list of matrices of one shape, which may be empty, to a list of the same shapes and type.
Work = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def _owners(count: int, processes: int, turn: int) -> list[int]:
    return [(turn + index) % processes for index in range(count)]


def over_replicas(work: Work, tensors: Sequence[torch.Tensor], group: Any, turn: int) -> list[torch.Tensor]:
    """`work(tensors)`, where each process of `group` has the same `tensors`. Process `turn` takes the first."""
    rank, owners = group.rank(), _owners(len(tensors), group.size(), turn)
    results: dict[int, torch.Tensor] = {}
    stacks = {}
    for owner in sorted(set(owners)):
        indices = [index for index, each in enumerate(owners) if each == owner]
        if owner == rank:
            stacks[owner] = torch.stack(work([tensors[index] for index in indices]))
        else:
            stacks[owner] = tensors[0].new_empty((len(indices), *tensors[0].shape))
        results |= zip(indices, stacks[owner])
    sent = [
        distributed.broadcast(stack, distributed.get_global_rank(group, owner), group, async_op=True)
        for owner, stack in stacks.items()
    ]
    for each in sent:
        each.wait()  # type: ignore[union-attr]
    return [results[index] for index in range(len(tensors))]


def over_shards(work: Work, shards: Sequence[torch.Tensor], rows: int, group: Any, turn: int) -> list[torch.Tensor]:
    """This process's rows of `work(matrices)`, where `group` holds the `rows` of each in `shards`, as FSDP2 cuts them."""
    if not shards:
        return []
    processes, (held, width) = group.size(), shards[0].shape
    size = -(-rows // processes)
    heights = [min(max(rows - size * rank, 0), size) for rank in range(processes)]
    owners = _owners(len(shards), processes, turn)
    order, own = sorted(range(len(shards)), key=owners.__getitem__), owners.count(group.rank())
    as_shards = [held * owners.count(rank) for rank in range(processes)]
    as_matrices = [height * own for height in heights]

    outgoing, incoming = torch.cat([shards[index] for index in order]), shards[0].new_empty((rows * own, width))
    distributed.all_to_all_single(incoming, outgoing, as_matrices, as_shards, group)
    if own:
        parts = [part.view(own, height, width) for part, height in zip(incoming.split(as_matrices), heights)]
        results = torch.stack(work(list(torch.cat(parts, dim=1))))
        incoming = torch.cat([part.reshape(-1, width) for part in results.split(heights, dim=1)])
    distributed.all_to_all_single(outgoing, incoming, as_shards, as_matrices, group)
    found = dict(zip(order, outgoing.view(len(shards), held, width)))
    return [found[index] for index in range(len(shards))]


@cache
def can_spread(group: Any, device: torch.device) -> bool:
    """Tries both ways on a few numbers, once. All processes of `group` get the same answer."""
    matrices = list(torch.arange(30.0, device=device).view(3, 5, 2))
    size = -(-5 // group.size())
    shards = [matrix[size * group.rank() :][:size] for matrix in matrices]

    def negate(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [-tensor for tensor in tensors]

    try:
        results = over_replicas(negate, matrices, group, 1) + over_shards(negate, shards, 5, group, 1)
        fault = None if all(map(torch.equal, results, negate(matrices + shards))) else "a trial gave a wrong result"
    except RuntimeError as error:
        fault = f"a trial raised {error!r}"
    faults = torch.tensor(float(fault is not None), device=device)
    distributed.all_reduce(faults, group=group)
    if fault:
        logger.warning(f"Every process works on every matrix, because {fault}.")
    return not faults.item()


def over_mesh(work: Work, shards: Sequence[torch.Tensor], like: Any, turn: int) -> list[torch.Tensor]:
    """This process's part of `work(matrices)`, where `shards` are its part of matrices that are laid out as `like`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, placements, home = like.device_mesh, like.placements, shards[0].device
    # They may have been offloaded.
    shards = [shard.to(mesh.device_type) for shard in shards]
    is_by_rows = type(placements[-1]) is Shard and placements[-1].dim == 0
    is_by_rows = is_by_rows and can_spread(mesh.get_group(mesh.ndim - 1), shards[0].device)
    if is_by_rows and mesh.ndim == 1:
        results = over_shards(work, shards, like.shape[0], mesh.get_group(), turn)
    elif is_by_rows and mesh.ndim == 2 and placements[0].is_replicate():

        def in_replica(own: list[torch.Tensor]) -> list[torch.Tensor]:
            # The turns that this replica has had.
            earlier = len(range(mesh.get_local_rank(0), turn, mesh.size(0)))
            return over_shards(work, own, like.shape[0], mesh.get_group(1), earlier)

        results = over_replicas(in_replica, shards, mesh.get_group(0), turn)
    else:
        # Every process does all the work, as under tensor parallelism.
        layout = {"shape": like.shape, "stride": like.stride()}
        whole = work([DTensor.from_local(shard, mesh, placements, **layout).full_tensor() for shard in shards])
        copies = (DTensor.from_local(each, mesh, [Replicate()] * mesh.ndim) for each in whole)
        results = [each.redistribute(mesh, placements).to_local() for each in copies]
    return [each.to(home) for each in results]
