"""Real PyTorch jobs (random weights, no downloads) that stress a GPU allocator.

    python torch_workloads.py NAME [--seed N] [--trace FILE.csv] [--cap-mib N]

Prints one JSON line. With --trace it also writes the job's allocator calls.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator

import torch

DEVICE = "cuda"
STEP_MARK = 1_234_577  # an allocation of this size marks a step's end in the history
Steps = Iterator[torch.Tensor]


def llama(layers: int = 16) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
    )
    with torch.device(DEVICE):
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)


def tokens(batch: int, length: int, vocabulary: int = 30000) -> torch.Tensor:
    return torch.randint(vocabulary, (batch, length), device=DEVICE)


def chat_length(source: random.Random) -> int:
    return max(32, min(2048, int(source.lognormvariate(6.4, 0.6))))


def own_random() -> random.Random:
    """Libraries draw from the global generator when they are first imported, which would change a job's shapes.
    One had drawn once when the traces were recorded."""
    source = random.Random(torch.initial_seed())
    source.getrandbits(32)
    return source


def train(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], steps: int) -> Steps:
    model.train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    for _ in range(steps):
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def next_token_loss(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def gpt2_pretrain() -> Steps:
    """GPT-2 medium, mixed precision, every step the same shape."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEVICE):
        model = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16))
    loss = torch.autocast(DEVICE, torch.bfloat16)(lambda: next_token_loss(model, tokens(8, 1024)))
    return train(model, loss, 12)


def llama_finetune() -> Steps:
    """A 1.5B Llama, full fine-tuning, a new sequence length each step."""
    model, source = llama(), own_random()
    return train(model, lambda: next_token_loss(model, tokens(4, chat_length(source))), 40)


def llama_lora() -> Steps:
    """The same Llama with LoRA and recomputation, a new sequence length each step."""
    from peft import LoraConfig, get_peft_model

    base, source = llama(), own_random()
    base.gradient_checkpointing_enable()
    base.enable_input_require_grads()
    model = get_peft_model(base, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return train(model, lambda: next_token_loss(model, tokens(4, chat_length(source))), 30)


def llama_generate() -> Steps:
    """Batched decoding with a growing key-value cache."""
    model, source = llama(layers=8).eval(), own_random()
    for _ in range(8):
        prompt = tokens(source.choice([8, 16, 32, 64]), chat_length(source))
        yield (
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                max_new_tokens=32,
                min_new_tokens=32,
                pad_token_id=0,
            )
            .float()
            .mean()
        )


def moe_train() -> Steps:
    """A mixture of experts: routing decides the tensor sizes."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_local_experts=8,
    )
    with torch.device(DEVICE):
        model = MixtralForCausalLM._from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    source = own_random()
    return train(model, lambda: next_token_loss(model, tokens(8, chat_length(source))), 20)


def resnet_multiscale() -> Steps:
    """ResNet-50 with a new image size each step."""
    from torchvision.models import resnet50

    model = resnet50().to(DEVICE)

    def loss() -> torch.Tensor:
        side = random.randrange(128, 353, 32)
        return model(torch.randn(64, 3, side, side, device=DEVICE)).square().mean()

    return train(model, loss, 40)


def detection_train() -> Steps:
    """Faster R-CNN on images of mixed sizes."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).to(DEVICE)

    def sample() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image = torch.rand(3, random.randint(400, 800), random.randint(400, 800), device=DEVICE)
        corners = torch.rand(random.randint(1, 30), 2, device=DEVICE) * 250
        labels = torch.ones(len(corners), dtype=torch.long, device=DEVICE)
        return image, {"boxes": torch.cat([corners, corners + 120], 1), "labels": labels}

    def loss() -> torch.Tensor:
        images, targets = zip(*(sample() for _ in range(4)))
        return sum(model(list(images), list(targets)).values())

    return train(model, loss, 20)


def gnn_train() -> Steps:
    """Graph attention over sampled graphs: no two steps share a size."""
    from torch_geometric.nn import GAT

    model = GAT(128, 256, 3, heads=4).to(DEVICE)

    def loss() -> torch.Tensor:
        nodes = random.randint(20_000, 200_000)
        edges = torch.randint(nodes, (2, nodes * random.randint(5, 12)), device=DEVICE)
        return model(torch.randn(nodes, 128, device=DEVICE), edges).square().mean()

    return train(model, loss, 100)


WORKLOADS = {
    job.__name__: job
    for job in (
        gpt2_pretrain,
        llama_finetune,
        llama_lora,
        llama_generate,
        moe_train,
        resnet_multiscale,
        detection_train,
        gnn_train,
    )
}


def write_trace(path: str) -> None:
    ids: dict[int, int] = {}
    count = 0
    with open(path, "w") as out:
        out.write("op,id,bytes\n")
        for event in torch.cuda.memory._snapshot()["device_traces"][0]:
            if event["action"] == "alloc" and event["size"] == STEP_MARK:
                out.write("step,,\n")
            elif event["action"] == "alloc":
                ids[event["addr"]] = count
                out.write(f"alloc,{count},{event['size']}\n")
                count += 1
            elif event["action"] == "free_requested" and event["addr"] in ids:
                out.write(f"free,{ids.pop(event['addr'])},\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trace")
    parser.add_argument("--cap-mib", type=int)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    if args.cap_mib:
        torch.cuda.set_per_process_memory_fraction(args.cap_mib * 2**20 / torch.cuda.mem_get_info()[1])
    if args.trace:
        torch.cuda.memory._record_memory_history(context=None, max_entries=5_000_000)
    steps = WORKLOADS[args.name]()
    next(steps).item()  # the first step loads kernels and libraries, so it is not timed
    start = time.perf_counter()
    for result in steps:
        if args.trace:
            torch.empty(STEP_MARK, dtype=torch.uint8, device=DEVICE)
    last = result.item()
    seconds = time.perf_counter() - start
    stats = torch.cuda.memory_stats()
    print(
        json.dumps(
            {
                "name": args.name,
                "seconds": round(seconds, 3),
                "last": last,
                "live_mib": stats["requested_bytes.all.peak"] >> 20,
                "held_mib": stats["reserved_bytes.all.peak"] >> 20,
                "retries": stats["num_alloc_retries"],
            }
        )
    )
    if args.trace:
        write_trace(args.trace)


if __name__ == "__main__":
    main()
