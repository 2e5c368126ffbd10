"""Real processes on gloo, over loopback. They start once, and then run the functions that they are sent."""

import io
import multiprocessing
import os
import time
import traceback
from datetime import timedelta
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

TIMEOUT = 120  # seconds

# The server imports torch once. It starts no threads, so that it is safe to fork, as pytest's own process is not.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["foveal.distributed", "pytest"])


class World:
    def __init__(self, size, folder):
        self.size, self._pipes, self._ranks = size, [], []
        for rank in range(size):
            ours, theirs = _processes.Pipe()
            self._pipes.append(ours)
            self._ranks.append(_processes.Process(target=_serve, args=(rank, size, folder, theirs), daemon=True))
            self._ranks[-1].start()
            theirs.close()

    @property
    def is_open(self):
        return bool(self._ranks)

    def run(self, function, *arguments):
        """Returns each rank's `function(*arguments)`. The first failure ends the world, as others may wait for it."""
        try:
            for pipe in self._pipes:
                _send(pipe, function, arguments)
            results, deadline = {}, time.monotonic() + TIMEOUT
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} do not answer"
                for pipe in ready:
                    failure, results[pipe] = _receive(pipe)
                    assert not failure, f"rank {self._pipes.index(pipe)}: {failure}"
            return [results[pipe] for pipe in self._pipes]
        except BaseException:
            self.close()
            raise

    def close(self):
        while self._ranks:
            rank = self._ranks.pop()
            rank.kill()
            rank.join()


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT))
    while True:
        function, arguments = _receive(pipe)
        try:
            _send(pipe, None, function(*arguments))
        except (Exception, pytest.fail.Exception):
            _send(pipe, traceback.format_exc(), None)


def _send(pipe, *message):
    """A pipe's own send() would put tensors in shared memory."""
    torch.save(message, buffer := io.BytesIO())
    pipe.send_bytes(buffer.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


@cache
def mesh_of(shape, names=None):
    """Of the world's first ranks. Every rank must ask for it."""
    return DeviceMesh("cpu", torch.arange(torch.Size(shape).numel()).view(shape), mesh_dim_names=names)
