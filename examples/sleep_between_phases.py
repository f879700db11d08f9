"""Reinforcement learning on one GPU: generation under a CUDA graph alternates with training.

Each phase puts the other's memory to sleep, so the job fits in the larger of the two, not in their sum.
"""

import torch
import vralloc

VOCABULARY, WIDTH, BATCH, LENGTH = 1024, 2048, 256, 16


def new_model() -> torch.nn.Module:
    """Predicts the next token from the last."""
    with torch.device("cuda"):
        layers = [
            layer
            for _ in range(8)
            for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH))
        ]
        return torch.nn.Sequential(
            torch.nn.Embedding(VOCABULARY, WIDTH),
            *layers,
            torch.nn.Linear(WIDTH, VOCABULARY),
        )


class Generator:
    """A copy of the model, and a graph that extends every sequence by one token."""

    def __init__(self) -> None:
        self.model = new_model().requires_grad_(False)
        self._last = torch.zeros(BATCH, dtype=torch.long, device="cuda")
        self._noise = torch.ones(BATCH, VOCABULARY, device="cuda")
        self._step()  # Libraries cannot start during a capture.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._step()

    def _step(self) -> None:
        self._last.copy_((self.model(self._last).softmax(1) / self._noise).argmax(1))

    def sample(self) -> torch.Tensor:
        tokens = [self._last.zero_().cpu()]
        for _ in range(LENGTH):
            self._noise.exponential_()
            self._graph.replay()
            tokens.append(self._last.cpu())
        return torch.stack(tokens, 1)


def learn(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor
) -> float:
    """Even tokens are rewarded. Returns the mean reward."""
    rewards = (tokens[:, 1:] % 2 == 0).float()
    losses = torch.nn.functional.cross_entropy(
        model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none"
    )
    optimizer.zero_grad()
    (losses * (rewards - rewards.mean())).mean().backward()
    optimizer.step()
    return rewards.mean().item()


def main(rounds: int = 6) -> None:
    vralloc.torch.install()
    torch.manual_seed(0)
    generation, training = vralloc.Pool(), vralloc.Pool()
    with training.use():
        model = new_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    training.sleep()
    with generation.use():
        generator = Generator()

    for round_ in range(rounds):
        generation.wake()
        # Sleeping tensors can be read, so the new weights come straight from the host.
        generator.model.load_state_dict(model.state_dict())
        tokens = generator.sample()
        generation.sleep()

        training.wake()
        with training.use():  # It covers the gradients and the optimiser's state too.
            reward = learn(model, optimizer, tokens.cuda())
        training.sleep()
        held, asleep = (
            vralloc.memory_reserved() >> 20,
            vralloc.memory_stats()["asleep_bytes"] >> 20,
        )
        print(
            f"round {round_}: reward {reward:.4f}, {held} MiB on the GPU, {asleep} MiB asleep"
        )


if __name__ == "__main__":
    main()
