"""A DDP job that loses a rank, and trains on with no restart.

    collrs run -n 3 --grace 600 -- python examples/elastic_ddp.py

The launcher must leave the other ranks running when one dies. torchrun does not.
"""

import os
import signal

import collrs.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, FATAL_STEP = 200, 80


def resume(network: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> int:
    """Gives all ranks the state of the one that came furthest. The last all_reduce before a death
    can succeed on some ranks and fail on others."""
    steps = [0] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    state = [network.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, steps.index(max(steps)))
    network.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return max(steps)


def main() -> None:
    dist.init_process_group("collrs")
    is_victim = dist.get_rank() == 0 and dist.get_world_size() > 1
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

    step = 0
    while step <= STEPS:
        try:
            step = resume(network, optimizer, step)
            # A wrapper whose backward pass has failed cannot be used again.
            model = DistributedDataParallel(network)
            while step <= STEPS:
                inputs = torch.randn(64, 4)
                loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
                if is_victim and step == FATAL_STEP:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if step % 50 == 0 and dist.get_rank() == 0:
                    ranks = dist.get_world_size()
                    print(f"step {step:3} on {ranks} ranks: loss {loss.item():.4f}", flush=True)
                step += 1
        except RuntimeError:
            if collrs.torch.communicator().diagnose().fault is None:
                raise
            model = None
            survivors = collrs.torch.recover()
            if dist.get_rank() == 0:
                print(f"step {step:3} failed; ranks {survivors} go on", flush=True)

    total = sum(weights.double().sum().item() for weights in network.parameters())
    print(f"rank {dist.get_rank()} ends with weights that sum to {total!r}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
