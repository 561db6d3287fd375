"""Two ranks, in a process group that takes only the device's tensors, as NCCL's does."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import fxlathe
from support.causal import causal, logits_of


def _simulate_nccl(store, rank):
    from support.simulated_gpu import is_ours, on_host, tree_leaves, tree_map

    dist.init_process_group("sim:gloo", store=store, rank=rank, world_size=2)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("simulated", store), rank, 2)
    for name in ("allreduce", "alltoall_base"):

        def collective(_, *args, name=name):
            assert all(is_ours(x) for x in tree_leaves(args) if torch.is_tensor(x))
            return getattr(gloo, name)(*tree_map(on_host, args))

        setattr(dist.ProcessGroup, name, collective)


@torch.no_grad()
def run_rank(rank, kind, path):
    torch.set_num_threads(1)
    store, device = dist.FileStore(path, 2), torch.device(kind, rank if kind == "cuda" else 0)
    if kind == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    else:
        _simulate_nccl(store, rank)
    model, ids = fxlathe.compress(causal(), weights="bf16"), torch.tensor([[1, 2, 3]])
    expected = logits_of(model, ids, 2, kv_dtype="f32")[1]
    placements = {"*.down_proj.weight": [Shard(1)], "lm_head.weight": [Shard(0)]}
    fxlathe.compile(
        model.to(device),
        mesh=dist.DeviceMesh.from_group(dist.group.WORLD, kind),
        placements=placements,
    )
    torch.testing.assert_close(
        logits_of(model, ids, 2, kv_dtype="f32")[1].cpu(), expected, atol=1e-3, rtol=0
    )
    with pytest.raises(ValueError, match="disagree on the tokens"):
        fxlathe.generate(model, ids + rank, 1, kv_dtype="f32")


def test_ranks_share_a_model_and_compare_notes_on_the_host(device, quick_products, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL takes a GPU for each rank")
    context = multiprocessing.get_context("spawn" if device.type == "cuda" else "fork")
    script = f"import runpy; runpy.run_path({__file__!r})['run_rank']"
    ranks = [
        context.Process(
            target=exec,
            args=(f"{script}({rank}, {device.type!r}, {str(tmp_path / 'store')!r})",),
            daemon=True,
        )
        for rank in range(2)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(240)
    assert [each.exitcode for each in ranks] == [0, 0]
