"""Write large networks with their queries: python vnnlib_benchmarks/large_models.py OUT NAME...

Each NAME becomes a benchmark folder, OUT/NAME. It needs PyTorch.

resnet18_32, resnet18_224  timm/resnet18.a1_in1k from the Hugging Face hub, on a smooth random image
vgg16                      VGG-16's shape with random weights, and 100 free pixels
planted                    241,000 ReLUs; in each query a known point violates the property by 1e-4
interval_resnet            a small ResNet, trained with interval bounds on --mnist IMAGES LABELS
"""

import argparse
import gzip
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import polypath

Queries = Iterator[tuple[str, polypath.Property]]

_VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, and convolutions
_VIOLATION = 1e-4
_TRAINING_RADIUS, _TRAINING_STEPS = 0.1, 500


def _image(side: int) -> Any:
    return functional.interpolate(torch.rand(1, 3, 8, 8), side, mode="bilinear")


def _box(model: Any, image: Any, radius: Any) -> tuple[polypath.Property, np.ndarray]:
    """The assumptions of a query, and the scores at the image."""
    scores, centre = model(image)[0].detach().numpy(), image.numpy().ravel().astype(float)
    query = polypath.Property(centre.size, len(scores))
    query.assume(query.x >= centre - radius, query.x <= centre + radius)
    return query, scores


def _robust(model: Any, image: Any, radius: Any) -> polypath.Property:
    query, scores = _box(model, image, radius)
    label = int(scores.argmax())
    return query.forbid((query.y[np.arange(len(scores)) != label] >= query.y[label]).any())


def _initialised(model: Any) -> Any:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model.eval()


class _Block(nn.Module):
    """With the names that ResNet-18's stored weights have."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        side = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(side if stride > 1 else []))

    def forward(self, x: Any) -> Any:
        main = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (main + self.downsample(x)).relu()


def resnet18(side: int) -> tuple[Any, Any, Queries]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, (old, new) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{number}", nn.Sequential(_Block(old, new), _Block(new, new)))
    model.mean, model.flat, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    image = (_image(side) - 0.45) / 0.225
    return model.eval(), image, iter([("1e-6", _robust(model, image, 1e-6))])


def vgg16() -> tuple[Any, Any, Queries]:
    layers, channels = [], 3
    for width, count in _VGG_STAGES:
        for _ in range(count):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    layers += [nn.Flatten(), nn.Linear(25088, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    model, image = _initialised(nn.Sequential(*layers, nn.Linear(4096, 1000))), _image(224)
    is_free = np.zeros(image.numel())
    is_free[torch.randperm(image.numel())[:100]] = 1
    return model, image, ((f"{r}", _robust(model, image, r * is_free)) for r in (1e-5, 1e-3))


def planted() -> tuple[Any, Any, Queries]:
    widths, strides = (3, 64, 64, 128, 128, 128, 40), (1, 1, 2, 1, 1, 1)
    layers = []
    for inputs, outputs, stride in zip(widths, widths[1:], strides, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(10240, 1400), nn.ReLU(), nn.Linear(1400, 10)]
    model, image = _initialised(nn.Sequential(*layers)), _image(32)

    def with_counterexample(radius: float) -> polypath.Property:
        point = image.clone().requires_grad_()
        for step in np.geomspace(radius, radius / 50, 30):
            (gradient,) = torch.autograd.grad(model(point)[0, 0], point)
            point = image + (point + step * gradient.sign() - image).clamp(-radius, radius)
        query, _ = _box(model, image, radius)
        return query.forbid(query.y[0] >= model(point)[0, 0].item() - _VIOLATION)

    return model, image, ((f"{r}", with_counterexample(r)) for r in (1e-5, 1e-4, 3e-4, 1e-3))


class _IntervalResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 64, 4, 2, 1)
        self.convs = nn.ModuleList(nn.Conv2d(64, 64, 3, 1, 1) for _ in range(4))
        self.hidden, self.last = nn.Linear(64 * 14 * 14, 100), nn.Linear(100, 10)

    def forward(self, x: Any) -> Any:
        x = self.stem(x).relu()
        for first, second in zip(self.convs[::2], self.convs[1::2], strict=True):
            x = (x + second(first(x).relu())).relu()
        return self.last(self.hidden(x.flatten(1)).relu())

    def worst_scores(self, x: Any, radius: float, labels: Any) -> Any:
        """Upper bounds, by intervals, on each score less the label's."""

        def through(layer: Any, ends: Any) -> Any:
            weights = {"weight": layer.weight.abs(), "bias": 0 * layer.bias}
            spread = torch.func.functional_call(layer, weights, (ends[1] - ends[0]) / 2)
            centre = layer(ends.mean(0))
            return torch.stack([centre - spread, centre + spread])

        ends = through(self.stem, torch.stack([x - radius, x + radius])).relu()
        for first, second in zip(self.convs[::2], self.convs[1::2], strict=True):
            ends = (ends + through(second, through(first, ends).relu())).relu()
        lower, upper = through(self.hidden, ends.flatten(2)).relu()[:, :, None]
        rows = self.last.weight - self.last.weight[labels, None]
        products = torch.maximum(rows * lower, rows * upper).sum(2)
        return products + self.last.bias - self.last.bias[labels, None]


def interval_resnet(files: list[Path]) -> tuple[Any, Any, Queries]:
    pixels, classes = (np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8) for f in files)
    images = torch.tensor(pixels[16:].reshape(-1, 1, 28, 28)) / 255
    labels, model = torch.tensor(classes[8:]).long(), _IntervalResNet()
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for step in range(_TRAINING_STEPS):
        batch = torch.randint(100, len(images), (32,))  # the first hundred are held out
        radius = _TRAINING_RADIUS * min(1, (1.5 * step / _TRAINING_STEPS) ** 4)
        scores = model.worst_scores(images[batch], radius, labels[batch])
        optimiser.zero_grad()
        functional.cross_entropy(scores, labels[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimiser.step()
    accuracy = (model(images[:100]).argmax(1) == labels[:100]).sum()
    print(f"interval_resnet gets {accuracy} of 100 held-out images right")
    cases = ((k, radius) for k in range(10) for radius in (0.1, 0.15))
    queries = ((f"{k}_{r}", _robust(model, images[k : k + 1], r)) for k, r in cases)
    return model.eval(), images[:1], queries


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mnist", type=Path, nargs=2, help="gzipped IDX files")
    options = parser.parse_args()
    makers = {
        "resnet18_32": lambda: resnet18(32),
        "resnet18_224": lambda: resnet18(224),
        "vgg16": vgg16,
        "planted": planted,
        "interval_resnet": lambda: interval_resnet(options.mnist),
    }
    for name in options.names:
        torch.manual_seed(options.seed)
        (model, image, queries), folder = makers[name](), options.out / name
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(model, (image,), folder / "model.onnx", dynamo=False)
        np.save(folder / "image.npy", image.numpy())
        rows = []
        for label, query in queries:
            (folder / f"query_{label}.vnnlib").write_text(str(query))
            rows.append(f"model.onnx,query_{label}.vnnlib,120\n")
        (folder / "instances.csv").write_text("".join(rows))


if __name__ == "__main__":
    main()
