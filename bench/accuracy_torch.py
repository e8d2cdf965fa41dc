"""python -m bench.accuracy_torch RUN MNIST MODE: reproduce a run of lenet-relu in PyTorch, and print JSON.

The initial weights, preprocessing, loss and per-step learning rates are the run's. Data preparation and compilation
are not timed.
"""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import nn

import fastconv as fc


def build_lenet_relu():
    features = [nn.Conv2d(1, 6, 5), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(True), nn.MaxPool2d(2)]
    head = [nn.Linear(256, 120), nn.ReLU(True), nn.Linear(120, 84), nn.ReLU(True), nn.Linear(84, 10)]
    return nn.Sequential(*features, nn.Flatten(), *head)


def convert_to_tensors(split, preprocessing):
    x = split.x * np.float32(preprocessing.scale) + np.float32(preprocessing.offset)
    return torch.from_numpy(x), torch.from_numpy(split.y.astype(np.int64))


def reproduce_run(run_directory, mnist_directory, mode):
    summary = json.loads((run_directory / "summary.json").read_text())
    model = fc.load(run_directory / "model.safetensors")
    data = fc.load_data(mnist_directory)
    recipe = fc.Recipe.from_dict(summary["recipe"])
    adam = recipe.optimizer
    if recipe.augmentation or not isinstance(adam, fc.Adam):
        sys.exit(f"the recipe must use Adam or AdamW without augmentation, not {adam} with {recipe.augmentation}")
    torch.set_num_threads(summary["threads"])
    torch.manual_seed(summary["seed"])
    x_train, y_train = convert_to_tensors(data.train, model.preprocessing)
    x_test, y_test = convert_to_tensors(data.test, model.preprocessing)

    net = build_lenet_relu()
    initial_weights = fc.models.lenet_relu(seed=summary["seed"]).state_dict()
    net.load_state_dict({key: torch.tensor(value) for key, value in initial_weights.items()})
    if mode != "eager":
        net = net.to(memory_format=torch.channels_last)
    optimizer_class = torch.optim.AdamW if isinstance(adam, fc.AdamW) else torch.optim.Adam
    optimizer = optimizer_class(net.parameters(), adam.lr, adam.betas, adam.eps, adam.weight_decay, fused=True)

    def compute_loss(x, y):
        return nn.functional.cross_entropy(net(x), y, label_smoothing=model.loss.label_smoothing)

    if mode == "compiled":
        compute_loss = torch.compile(compute_loss, dynamic=False)
    batches = torch.arange(len(x_train)).split(recipe.batch_size)
    for indices in batches[0], batches[-1]:  # warm up both batch sizes
        compute_loss(x_train[indices], y_train[indices]).backward()

    step_count = recipe.epochs * len(batches)
    factors = recipe.schedule.compute_factors(np.arange(step_count, dtype=float), len(batches), step_count)
    learning_rates = iter(adam.lr * factors)
    start_time = perf_counter()
    for _ in range(recipe.epochs):
        for indices in torch.randperm(len(x_train)).split(recipe.batch_size):
            optimizer.param_groups[0]["lr"] = float(next(learning_rates))
            optimizer.zero_grad()
            compute_loss(x_train[indices], y_train[indices]).backward()
            optimizer.step()
    seconds = perf_counter() - start_time

    with torch.inference_mode():
        accuracy = (net(x_test).argmax(1) == y_test).double().mean().item()
    return {"train_seconds": seconds, "test_accuracy": accuracy}


if __name__ == "__main__":
    print(json.dumps(reproduce_run(Path(sys.argv[1]), *sys.argv[2:])))
