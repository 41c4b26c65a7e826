"""Programs on real frameworks, none of which knows of collrs. Each makes its own default group.

The job runs once on Gloo and once on collrs. For each program, each rank writes a digest of its
results and the calls that collrs counted into the folder that is the first argument. The imports
are slow, so each program runs in a fork of one process.
"""

import collections
import functools
import hashlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms import ddp_comm_hooks as hooks
from torch.distributed.algorithms.ddp_comm_hooks import (
    ddp_zero_hook,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
STANDS_IN = os.environ.get("COLLRS_GLOO") == "1"


def llama() -> LlamaForCausalLM:
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, eos_token_id=None))


def texts() -> list[dict]:
    return [{"input_ids": row, "labels": row} for row in torch.randint(64, (17, 8))]


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 24))


def own_batch(step: int) -> torch.Tensor:
    return torch.randn(4, 24, generator=torch.Generator().manual_seed(2 * step + RANK))


def trainer() -> list:
    arguments = TrainingArguments(
        FOLDER / "trainer",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(llama(), arguments, train_dataset=texts(), eval_dataset=texts())
    losses = [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
    return [torch.tensor(losses, dtype=torch.float64), *trainer.model.parameters()]


def with_accelerate() -> list:
    accelerator, model = accelerate.Accelerator(cpu=True), perceptron()
    assert accelerator.num_processes == 2
    batches = DataLoader(torch.randn(21, 24), batch_size=4, shuffle=True)
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), batches
    )
    results = []
    for batch in batches:
        output = model(batch)
        accelerator.backward(loss := output.square().mean())
        optimizer.step()
        optimizer.zero_grad()
        results += [accelerator.gather_for_metrics(output), accelerator.reduce(loss, "mean")]
    assert accelerate.utils.gather_object([RANK]) == [0, 1]
    accelerator.wait_for_everyone()
    return [*results, *model.parameters()]


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = perceptron()

    def prepare_data(self) -> None:
        """Lightning waits for this in a Gloo group of its own, whose timeout is 10,000 days."""

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def with_lightning() -> list:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=FOLDER, **quiet
    )
    trainer.fit(model := Autoencoder(), DataLoader(torch.randn(16, 24), batch_size=4))
    return [trainer.callback_metrics["loss_epoch"], *model.parameters()]


def tensor_parallel_generation() -> list:
    llama().save_pretrained(saved := FOLDER / f"llama-{RANK}")
    plan = DistributedConfig(tp_plan="auto")
    model = LlamaForCausalLM.from_pretrained(saved, distributed_config=plan)
    wanted = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.randint(64, (2, 5)), do_sample=False, **wanted)
    return [output.sequences, *output.logits]


def fsdp2_with_checkpoints() -> list:
    dist.init_process_group("gloo")

    def sharded() -> tuple:
        model = llama()
        for part in (*model.model.layers, model):
            fully_shard(part)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> list:
        model(tokens[RANK], labels=tokens[RANK]).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return [weight.full_tensor() for weight in model.parameters()]

    def state(*pair: object) -> dict:
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair), strict=True)
        )

    first, (before, after) = sharded(), torch.randint(64, (2, 2, 3, 8))
    step(*first, before)
    dcp.save(state(*first), checkpoint_id=FOLDER / "waited")
    dcp.async_save(state(*first), checkpoint_id=FOLDER / "background").result()
    wanted = step(*first, after)
    for name in ("waited", "background"):
        resumed = sharded()
        dcp.load(loaded := state(*resumed), checkpoint_id=FOLDER / name)
        set_state_dict(*resumed, **loaded)
        assert all(map(torch.equal, step(*resumed, after), wanted))
    return wanted


def with_hook(register: object, buckets: dict) -> list:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(perceptron(), **buckets)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    register(model)
    for step in range(6):
        optimizer.zero_grad()
        model(own_batch(step)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def with_zero_hook(wrap: object) -> list:
    """torch refuses these hooks a group named "gloo", so Gloo gives the reference by plain DDP."""
    dist.init_process_group("collrs" if STANDS_IN else "gloo")
    model = DistributedDataParallel(perceptron(), **MANY_BUCKETS)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, overlap_with_ddp=STANDS_IN, lr=0.1
    )
    if STANDS_IN:
        model.register_comm_hook(None, wrap(default_hooks.allreduce_hook, model, optimizer))
    for step in range(6):
        model.zero_grad()
        model(own_batch(step)).square().mean().backward()
        # The hooks leave out the first two steps, in which DDP settles its buckets.
        if not STANDS_IN and step >= 2:
            optimizer.step()
    return list(model.parameters())


def hook(function: object, state: object = None) -> object:
    return lambda model: model.register_comm_hook(state and state(), function)


def power_sgd() -> object:
    return powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)


def batched_power_sgd(model: nn.Module) -> None:
    # On any backend, torch 2.16's hook passes one matrix to a function that asserts a batch of them.
    orthogonalize = powerSGD_hook._orthogonalize
    powerSGD_hook._orthogonalize = lambda matrix: orthogonalize(matrix.unsqueeze(0))
    model.register_comm_hook(power_sgd(), powerSGD_hook.batched_powerSGD_hook)


def local_sgd() -> object:
    return post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 3)


MANY_BUCKETS = {"bucket_cap_mb": 0.001}
# These make calls from callbacks, whose order between buckets may differ from rank to rank on Gloo.
CHAINED = {
    "quantize per tensor": hook(hooks.quantization.quantization_pertensor_hook),
    "quantize per channel": hook(hooks.quantization.quantization_perchannel_hook),
    "PowerSGD": hook(powerSGD_hook.powerSGD_hook, power_sgd),
    "batched PowerSGD": batched_power_sgd,
    "fp16 wrapper": hook(
        default_hooks.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook), power_sgd
    ),
}
PLAIN = {
    "none": lambda model: None,
    "noop": hook(hooks.debugging.noop_hook),
    "allreduce": hook(default_hooks.allreduce_hook),
    "fp16": hook(default_hooks.fp16_compress_hook),
    "bf16": hook(default_hooks.bf16_compress_hook),
    "bf16 wrapper": hook(default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook)),
    "post-local SGD": hook(post_localSGD_hook.post_localSGD_hook, local_sgd),
    "fused optimizer": lambda model: model._register_fused_optim(torch.optim.SGD, 0.05),
    **{
        f"built-in {name}": lambda model, kind=kind: model._register_builtin_comm_hook(kind)
        for name, kind in dist.BuiltinCommHookType.__members__.items()
    },
}
PROGRAMS = {
    "Trainer": trainer,
    "accelerate": with_accelerate,
    "Lightning": with_lightning,
    "generation": tensor_parallel_generation,
    "FSDP2": fsdp2_with_checkpoints,
    **{name: functools.partial(with_hook, each, MANY_BUCKETS) for name, each in PLAIN.items()},
    **{name: functools.partial(with_hook, each, {}) for name, each in CHAINED.items()},
    "ZeRO": lambda: with_zero_hook(ddp_zero_hook.hook_with_zero_step),
    "interleaved ZeRO": lambda: with_zero_hook(ddp_zero_hook.hook_with_zero_step_interleaved),
}


def counted_calls() -> dict[str, int]:
    calls = collections.Counter()
    if not STANDS_IN:
        assert "collrs" not in sys.modules
        return calls
    from collrs.torch import communicator

    for group in dist.distributed_c10d._world.pg_map:
        for name, statistic in communicator(group).stats().items():
            if name.endswith("-calls"):
                calls[name.removesuffix("-calls")] += statistic["count"]
    return calls


def run(name: str) -> None:
    torch.manual_seed(0)
    digest = hashlib.sha256()
    for tensor in PROGRAMS[name]():
        assert tensor.isfinite().all()
        digest.update(tensor.detach().numpy().tobytes())
    outcome = {"digest": digest.hexdigest(), "calls": counted_calls()}
    dist.barrier()
    dist.destroy_process_group()
    (FOLDER / f"{name}.{RANK}.part").write_text(json.dumps(outcome))


def main() -> None:
    for name in sys.argv[2:] or PROGRAMS:
        child = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        child.start()
        child.join(120)
        if child.exitcode != 0:
            child.kill()
            sys.exit(f"{name} ended with {child.exitcode}")
        (FOLDER / f"{name}.{RANK}.part").rename(FOLDER / f"{name}.{RANK}.json")
        # Until rank 0's child has gone, its store is still on the port that the next one uses.
        while not (FOLDER / f"{name}.0.json").exists():
            time.sleep(0.01)


main()
