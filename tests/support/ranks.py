"""Runs many cases on four gloo ranks, which start once: `python -m support.ranks FOLDER [NAME...]`.

Each rank writes what became of each case to FOLDER/RANK.json.
"""

import gc
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

WORLD = 4
MESHES = {"2": [0, 1], "3": [0, 1, 2], "4": [0, 1, 2, 3], "2x2": [[0, 1], [2, 3]]}
MESHES |= {"reversed 2": [1, 0], "rotated 3": [1, 2, 0], "shuffled 2x2": [[0, 3], [2, 1]]}
# A failure leaves a group unusable, so each has its own.
MESHES |= {"other 2": [2, 3], "silent": [0, 2], "dying": [1, 3]}


def _rank(rank, folder, cases):
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
    meshes = {name: dist.DeviceMesh("cpu", ranks) for name, ranks in MESHES.items()}
    dist.barrier()
    results = {}
    for name, (case, mesh) in cases.items():
        if meshes[mesh].get_coordinate() is not None:
            torch.manual_seed(0)
            torch.compiler.reset()
            try:
                with torch.no_grad(), warnings.catch_warnings():
                    warnings.filterwarnings("error", "fxlathe")
                    case(meshes[mesh])
                results[name] = "ok"
            except SystemExit:
                results[name] = "ok"
                break
            except BaseException:
                results[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(results))


def main(folder, *names):
    gc.set_threshold(50_000, 20, 100)  # As in conftest.py.
    from support.rank_cases import CASES, warm_up

    torch.set_num_threads(1)
    warm_up()
    gc.freeze()  # A collection would make each rank copy all that torch has imported.
    cases = {name: case for name, case in CASES.items() if not names or name in names}
    for rank in range(WORLD):
        if os.fork() == 0:  # So that all share the seconds of imports.
            try:
                _rank(rank, Path(folder), cases)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
    for _ in range(WORLD):
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
