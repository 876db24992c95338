"""The training loop of every network. torch is an extra, and is imported only when a network is used."""

import importlib.util
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.learning.forest import Array

if TYPE_CHECKING:
    from torch import Tensor, nn

Network = TypeVar("Network", bound="nn.Module")
INSTALL_HINT = "pip install 'hpcpower[neural]'"


@dataclass(frozen=True)
class Budget:
    epochs: int = 30
    seconds: float = 300.0  # of this process's CPU time, so that a busy machine trains the same network
    patience: int = 4  # epochs without a better validation loss
    batch: int = 256
    learning_rate: float = 3e-3
    weight_decay: float = 1e-4


class Trained(NamedTuple):
    epochs: int
    validation_loss: float
    cpu_s: float


def torch_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


def require_torch(model: str) -> None:
    if not torch_installed():
        raise InputError(f"The model {model} needs torch, which is not installed. Try {INSTALL_HINT}.")


def build(make: Callable[[], Network], weights: Mapping[str, Array] | None = None, prefix: str = "") -> Network:
    """A network on the GPU where there is one, seeded, or with the weights that `weights_of` gave."""
    import torch

    # These networks are small: more threads mostly wait for each other, on a controller that has other work.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = make()
    if weights is not None:
        network.load_state_dict({name: torch.tensor(weights[prefix + name]) for name in network.state_dict()})
    return network.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def weights_of(network: "nn.Module", prefix: str = "") -> dict[str, Array]:
    """Plain arrays, for `archive.pack`."""
    return {prefix + name: value.detach().cpu().numpy().copy() for name, value in network.state_dict().items()}


def train(
    network: "nn.Module",
    loss: "Callable[..., Tensor]",
    training: Sequence[Array],
    validation: Sequence[Array],
    budget: Budget,
) -> Trained:
    """Minimises `loss(*batch)`, a mean over the rows of the arrays, and keeps the weights that validated best.

    With no validation rows, the training rows stand in for them.
    """
    import torch

    began_s = time.process_time()
    validation = validation if len(validation[0]) else training
    optimiser = torch.optim.AdamW(network.parameters(), budget.learning_rate, weight_decay=budget.weight_decay)
    random = np.random.default_rng(0)
    count = len(training[0])
    batches = math.ceil(count / budget.batch)
    best_loss, best_epoch, best = _validate(network, loss, validation, budget.batch), 0, weights_of(network)
    epoch, spent = 0, 0.0
    while epoch < budget.epochs and spent < 1 and epoch - best_epoch < budget.patience:
        network.train()
        for index, rows in enumerate(np.array_split(random.permutation(count), batches)):
            spent = (time.process_time() - began_s) / budget.seconds
            if spent >= 1:
                break
            # The clock steers the rate only where it, and not the epochs, is about to end the training.
            progress = max((epoch + index / batches) / budget.epochs, 2 * spent - 1)
            optimiser.param_groups[0]["lr"] = budget.learning_rate * (0.51 + 0.49 * math.cos(math.pi * progress))
            optimiser.zero_grad()
            torch.autograd.backward(loss(*_tensors(network, training, rows)))
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
        epoch += 1
        if (validation_loss := _validate(network, loss, validation, budget.batch)) < best_loss:
            best_loss, best_epoch, best = validation_loss, epoch, weights_of(network)
    network.load_state_dict({name: torch.tensor(value) for name, value in best.items()})
    return Trained(epoch, best_loss, time.process_time() - began_s)


def infer(network: "nn.Module", inputs: Sequence[Array], batch: int = 2048) -> Array:
    """`network(*inputs)`, a batch at a time."""
    import torch

    network.eval()
    with torch.inference_mode():
        parts = [slice(first, first + batch) for first in range(0, max(len(inputs[0]), 1), batch)]
        return np.concatenate([network(*_tensors(network, inputs, rows)).cpu().numpy() for rows in parts])


def masked_mean(errors: "Callable[[Tensor], Tensor]", truth: "Tensor") -> "Tensor":
    """The mean of `errors(truth)` where the truth is known. A NaN never reaches a gradient."""
    known = ~truth.isnan()
    return (errors(truth.nan_to_num()) * known).sum() / known.sum().clamp(min=1)


def _validate(network: "nn.Module", loss: "Callable[..., Tensor]", arrays: Sequence[Array], batch: int) -> float:
    import torch

    network.eval()
    count = len(arrays[0])
    with torch.no_grad():
        parts = np.array_split(np.arange(count), math.ceil(count / (4 * batch)))
        return sum(float(loss(*_tensors(network, arrays, rows))) * len(rows) for rows in parts) / count


def _tensors(network: "nn.Module", arrays: Sequence[Array], rows: Array | slice) -> "list[Tensor]":
    import torch

    device = next(network.parameters()).device
    return [
        torch.tensor(array[rows], dtype=torch.float32 if array.dtype.kind == "f" else None, device=device)
        for array in arrays
    ]
