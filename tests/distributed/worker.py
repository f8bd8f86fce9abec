"""One rank of a launch: `python -m tests.distributed.worker BACKEND FOLDER CASE...`."""

import faulthandler
import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from sharded_tbe._util.ranks import start_process_group
from tests.distributed.cases import CASES
from tests.distributed.support import World

CASE_SECONDS = int(os.environ.get("SHARDED_TBE_CASE_SECONDS", "120"))
GRACE_SECONDS = 10  # for the other ranks to finish a case that has failed on this one


def start(backend):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["LOCAL_WORLD_SIZE"] = str(min(size, 2))  # so that four ranks are two hosts
    gpus = min(torch.cuda.device_count(), size) if backend == "nccl" else 0
    if gpus:
        torch.cuda.set_device(rank % gpus)
        if gpus < size:  # NCCL lets ranks share a GPU only if they seem to be on different hosts
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    start_process_group(backend)
    return [torch.device("cuda", r % gpus) if gpus else torch.device("cpu") for r in range(size)]


def main(backend, folder, *names):
    logging.disable(logging.WARNING)
    devices = start(backend)
    rank, folder = dist.get_rank(), Path(folder)
    store = dist.FileStore(str(folder / f"store-{os.environ['MASTER_PORT']}"), len(devices))
    print("ranks are ready", flush=True)
    for number, name in enumerate(names):
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        error = ""
        try:
            CASES[name].run(World(rank, devices, folder, name))
            if backend == "nccl":
                torch.cuda.synchronize()
        except BaseException:  # pytest's failures are not Exceptions
            error = traceback.format_exc()
        with (folder / f"rank{rank}.jsonl").open("a") as report:
            print(json.dumps([name, error]), file=report)
        store.add(f"done{number}", 1)
        deadline = time.monotonic() + GRACE_SECONDS
        while store.add(f"done{number}", 0) < len(devices):
            if error and time.monotonic() > deadline:
                os._exit(1)  # the others wait in a collective that this rank will never join
            time.sleep(0.005)
    os._exit(0)  # ranks that share a GPU are slow to close their communicators


if __name__ == "__main__":
    main(*sys.argv[1:])
