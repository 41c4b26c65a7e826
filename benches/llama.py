"""Times a small Llama on collrs beside Gloo, on the ranks that it is started on: `make bench-llama`.

transformers takes torch's default group, so each rank has a process for each backend. They take turns
over several rounds. torch's fake backend moves nothing, and so shows what the fastest backend could
reach. A figure is the median round of the slowest rank.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import collrs
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig
from transformers.utils import logging

BACKENDS = ("collrs", "gloo", "fake")
VOCABULARY, LAYERS = 2048, 4
PROMPT, NEW_TOKENS = 16, 32
SEQUENCES, LENGTH, STEPS = 2, 32, 4


def llama(width: int) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


def generation(width: int) -> Callable[[], None]:
    """Greedy generation for one prompt, with transformers' own plan of tensor parallelism."""
    with tempfile.TemporaryDirectory() as folder:
        # With a default group, only rank 0 would save.
        model = llama(width)
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        plan = DistributedConfig(tp_plan="auto")
        model = LlamaForCausalLM.from_pretrained(folder, distributed_config=plan)
    prompt = torch.randint(VOCABULARY, (1, PROMPT))

    def generate() -> None:
        output = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        assert output.shape == (1, PROMPT + NEW_TOKENS)

    return generate


def fsdp2(width: int) -> Callable[[], None]:
    """Steps of AdamW, with each layer sharded by itself."""
    model = llama(width)
    for part in (*model.model.layers, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(VOCABULARY, (SEQUENCES, LENGTH))

    def train() -> None:
        for _ in range(STEPS):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


# What makes each task, and how many tokens or steps one run of it has.
TASKS = {"generation": (generation, NEW_TOKENS), "fsdp2": (fsdp2, STEPS)}


def serve(backend: str, store: str, width: int, parent: Connection) -> None:
    """Runs each task that the parent names, and answers with its seconds."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, store=dist.FileStore(store), rank=rank, world_size=size)
    actions: dict[str, Callable[[], None]] = {}
    while task := parent.recv():
        make, units = TASKS[task]
        action = actions[task] = actions.get(task) or make(width)
        dist.barrier()
        began = time.perf_counter()
        action()
        parent.send((time.perf_counter() - began) / units)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="*", help=f"some of {', '.join(TASKS)}; all by default")
    parser.add_argument("--width", type=int, default=256, help="the model's hidden size")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if set(options.task) - set(TASKS):
        parser.error(f"the tasks are {', '.join(TASKS)}")
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    comm, fork = collrs.world(), multiprocessing.get_context("fork")

    def timed(child: Connection, task: str) -> float:
        child.send(task)
        seconds: float = child.recv()
        return max(comm.all_gather_object(seconds))

    def row(*cells: object) -> None:
        if comm.rank == 0:
            print("".join(f"{cell:>16}" for cell in cells), flush=True)

    with tempfile.TemporaryDirectory() as own_folder:
        folder, children = comm.broadcast_object(own_folder), {}
        for backend in BACKENDS:
            here, there = fork.Pipe()
            arguments = backend, f"{folder}/{backend}", options.width, there
            children[here] = fork.Process(target=serve, args=arguments, daemon=True)
            children[here].start()
            there.close()
        row("a token or step", "collrs, ms", "Gloo, ms", "faster by", "no traffic, ms", "at best")
        for task in options.task or TASKS:
            # The first two rounds warm up.
            rounds = [[timed(child, task) for child in children] for _ in range(2 + options.rounds)]
            ours, gloo, fake = (1e3 * statistics.median(each) for each in zip(*rounds[2:]))
            times = [f"{milliseconds:.2f}" for milliseconds in (ours, gloo, fake)]
            row(task, *times[:2], f"{gloo / ours:.2f}x", times[2], f"{gloo / fake:.2f}x")
        for child, process in children.items():
            child.send(None)
            process.join()
        comm.barrier()


if __name__ == "__main__":
    main()
