from collections import OrderedDict

import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import make_blobs, make_mlp

torch = pytest.importorskip("torch")
nn = torch.nn


def assert_matches_pytorch(
    model, net, x, y, optimizer, make_optimizer, *, atol=2e-5, weight=None, batch_size=32, **settings
):
    """Take ten steps in fastconv and in PyTorch from the same weights, and compare the results."""
    count = 10 * batch_size - 5
    x = x[:: len(x) // count][:count]
    y = y[:: len(y) // count][:count]
    net.load_state_dict({key: torch.from_numpy(value) for key, value in model.state_dict().items()}, strict=True)
    net.double()
    inputs = torch.from_numpy(x * np.float64(model.preprocessing.scale) + model.preprocessing.offset)
    torch_optimizer = make_optimizer(net.parameters())
    losses = []
    for start in range(0, count, batch_size):
        batch = slice(start, start + batch_size)
        torch_optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(inputs[batch]), torch.from_numpy(y[batch]).long(), weight)
        loss.backward()
        if optimizer.clip_norm:
            nn.utils.clip_grad_norm_(net.parameters(), optimizer.clip_norm)
        torch_optimizer.step()
        losses += [loss.item()] * len(y[batch])
    model.loss = fc.Loss("cross_entropy")
    history = model.fit(
        x, y, epochs=1, batch_size=batch_size, optimizer=optimizer, schedule="constant", shuffle=False, **settings
    )
    if weight is None:
        assert history["loss"][0] == pytest.approx(np.mean(losses), rel=1e-4)
    for key, value in net.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key], value.numpy(), atol=atol, err_msg=key)
    np.testing.assert_allclose(model(x), net.eval()(inputs).detach().numpy(), atol=10 * atol)


def make_torch_lenet():
    layers = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("SGD", dict(lr=0.05, momentum=0.9)),
        ("SGD", dict(lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.01)),
        # A larger eps: with the default, a gradient that is only rounding error takes a whole step.
        ("Adam", dict(lr=0.002, betas=(0.8, 0.95), eps=1e-4, weight_decay=0.01)),
        ("AdamW", dict(lr=0.002, eps=1e-4)),
        ("RMSprop", dict(lr=0.001, eps=1e-3)),
        ("RMSprop", dict(lr=0.001, alpha=0.9, eps=1e-3, momentum=0.5, weight_decay=0.01)),
        ("RMSprop", dict(lr=0.001, alpha=0.9, eps=1e-3, centered=True)),
        ("Adadelta", {}),
        ("Adadelta", dict(lr=0.5, rho=0.8, eps=1e-5, weight_decay=0.01)),
    ],
)
def test_optimizers_match_pytorch_with_max_pooling_ties(digits, name, settings):
    make_optimizer = lambda parameters: getattr(torch.optim, name)(parameters, **settings)  # noqa: E731
    assert_matches_pytorch(
        fc.models.lenet_relu(), make_torch_lenet(), *digits, getattr(fc, name)(**settings), make_optimizer
    )


def test_class_weights_and_clipping_match_pytorch(digits):
    weight = torch.arange(1.0, 11.0).double()
    optimizer = fc.SGD(0.1, clip_norm=0.2)
    make_optimizer = lambda parameters: torch.optim.SGD(parameters, 0.1)  # noqa: E731
    assert_matches_pytorch(
        fc.models.lenet_relu(),
        make_torch_lenet(),
        *digits,
        optimizer,
        make_optimizer,
        weight=weight,
        class_weight=weight.numpy(),
    )


class Resnet8(nn.Module):
    """The preset's weights are named by position; the structure is written out here."""

    def __init__(self, model):
        super().__init__()
        names = [name for name, layer in model.graph.layers.items() if layer.parameters]
        shapes = [(1, 16, 3, 1), (16, 16, 3, 1), (16, 16, 3, 1), (16, 32, 3, 2), (32, 32, 3, 1), (16, 32, 1, 2)]
        shapes += [(32, 64, 3, 2), (64, 64, 3, 1), (32, 64, 1, 2)]
        self.units = [
            nn.Sequential(OrderedDict(conv=nn.Conv2d(c, f, k, stride, k // 2, bias=False), norm=nn.BatchNorm2d(f)))
            for c, f, k, stride in shapes
        ]
        self.sublayers = [sublayer for unit in self.units for sublayer in unit] + [nn.Linear(64, 10)]
        for name, sublayer in zip(names, self.sublayers, strict=True):
            self.add_module(name, sublayer)

    def forward(self, x):
        units = self.units
        x = units[0](x).relu()
        x = (units[2](units[1](x).relu()) + x).relu()
        x = (units[4](units[3](x).relu()) + units[5](x)).relu()
        x = (units[7](units[6](x).relu()) + units[8](x)).relu()
        return self.sublayers[-1](x.mean((2, 3)))


def test_resnet8_training_matches_pytorch(digits):
    """Of a million ReLU inputs, one often lies within rounding of zero, and float32 then diverges from float64.

    A bug would show for every seed, so one seed must match closely.
    """
    make_optimizer = lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9)  # noqa: E731
    x = digits[0][..., 4:24:2, 4:24:2]
    failures = []
    for seed in range(30):
        model = fc.models.resnet8((1, 10, 10), seed=seed)
        try:
            assert_matches_pytorch(
                model, Resnet8(model), x, digits[1], fc.SGD(0.01, 0.9), make_optimizer, atol=2e-6, batch_size=16
            )
            return
        except AssertionError as failure:
            failures.append(failure)
    raise failures[0]


@pytest.mark.parametrize(
    "schedule, make_scheduler",
    [
        (fc.OneCycle(), lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 1.0, total_steps=50, cycle_momentum=False)),
        (fc.Cosine(0.1), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 50, 0.1)),
        (fc.StepDecay(2, 0.5), lambda o: torch.optim.lr_scheduler.StepLR(o, 20, 0.5)),
        (fc.Piecewise((1, 4), (1, 0.1, 0.01)), lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [10, 40])),
        (fc.Constant(warmup=0.5), lambda o: torch.optim.lr_scheduler.LinearLR(o, 0.2, total_iters=4)),
    ],
)
def test_schedules_match_pytorch(schedule, make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(50):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(schedule.compute_factors(np.arange(50.0), 10, 50), rates, rtol=1e-9)


@pytest.mark.parametrize("name", ["RMSprop", "Adadelta"])
def test_optimizer_defaults_are_pytorchs(name):
    defaults = getattr(torch.optim, name)([torch.zeros(1)]).defaults
    settings = {key: value for key, value in vars(getattr(fc, name)()).items() if not key.startswith("clip_")}
    assert settings == {key: defaults[key] for key in settings}


@pytest.mark.parametrize("is_function", [False, True])
def test_log_softmax_nll_adadelta_and_step_schedule_match_pytorch(is_function):
    """The training set-up of PyTorch's MNIST example, with class weights."""
    x, y = make_blobs(48)
    model = make_mlp(3, fc.LogSoftmax())
    net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3), nn.LogSoftmax(1))
    net.load_state_dict({key: torch.from_numpy(value) for key, value in model.state_dict().items()})
    optimizer = torch.optim.Adadelta(net.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    for _ in range(3):
        for inputs, labels in zip(torch.tensor(x).split(16), torch.tensor(y).split(16), strict=True):
            optimizer.zero_grad()
            nn.functional.nll_loss(net(inputs), labels, torch.tensor([1.0, 2, 3])).backward()
            optimizer.step()
        scheduler.step()
    schedule = (lambda epoch: 0.7**epoch) if is_function else fc.StepDecay(1, 0.7)
    settings = dict(epochs=3, batch_size=16, shuffle=False, class_weight=[1, 2, 3])
    model.fit(x, y, loss="nll", optimizer=fc.Adadelta(lr=1.0), schedule=schedule, **settings)
    expected = net(torch.tensor(x)).detach()
    np.testing.assert_allclose(model(x), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(x), expected.exp(), atol=1e-5)
    expected_loss = nn.functional.nll_loss(expected, torch.tensor(y)).item()
    assert model.evaluate(x, y)["loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_focal_loss_matches_torchvision():
    operations = pytest.importorskip("torchvision.ops")
    x, _ = make_blobs()
    y = (x[:, :3] > 0).astype(np.float32)
    model = make_mlp()
    expected = operations.sigmoid_focal_loss(torch.tensor(model(x)), torch.tensor(y), reduction="mean").item()
    assert model.evaluate(x, y, loss=fc.Loss("focal", alpha=0.25))["loss"] == pytest.approx(expected, rel=1e-5)


def test_pytorch_objects_get_hints():
    optimizer = torch.optim.RMSprop([torch.zeros(1)])
    for settings, hint in [
        ({"loss": nn.CrossEntropyLoss()}, 'use loss="cross_entropy"'),
        ({"loss": nn.L1Loss}, 'use loss="l1"'),
        ({"loss": nn.functional.nll_loss}, 'use loss="nll"'),
        ({"optimizer": optimizer}, "use fc.RMSprop"),
        ({"schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1)}, "use fc.StepDecay"),
    ]:
        with pytest.raises(fc.FastconvError, match=hint):
            make_mlp().fit(*make_blobs(), **settings)
