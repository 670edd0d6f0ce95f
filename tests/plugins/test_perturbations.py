"""Haze, contrast and blur: their definitions, and proofs over all of epsilon."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import ndimage, stats

import polypath
from polypath.bounds import Box, propagate
from polypath.machine.numerics import numerics
from polypath.model.tensor import Builder
from support import dense, outputs_of, plugin, random_layers

NAMES = ["haze", "contrast", "blur"]
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6)) / 255
NETWORK = dense(random_layers(1, [90, 12, 12, 4]), shape=[1, 3, 5, 6])


@functools.cache
def make(name):
    return polypath.Registry().make("perturbations", name)


def test_the_definitions():
    image = np.random.default_rng(0).random((20, 24, 3))
    for name in NAMES:
        assert make(name).apply(image, 0) == pytest.approx(image, abs=1e-15)
    assert make("haze").apply(image, 0.3) == pytest.approx(0.7 * image + 0.3)
    assert make("contrast").apply(image, 0.3) == pytest.approx(((image - 0.15) / 0.7).clip(0, 1))
    assert (make("contrast").apply(image, 1) == (image > 0.5)).all()
    sigma = np.sqrt((8.5 / (20 - 19.99 * 0.9)) ** 2 - 0.425**2)
    cells = np.diff(stats.norm.cdf(np.arange(-8.5, 9) / sigma))
    kernel = np.outer(cells, cells)[..., None] / cells.sum() ** 2
    assert make("blur").apply(image, 0.9) == pytest.approx(
        ndimage.convolve(image, kernel, mode="mirror")
    )


@pytest.mark.parametrize("name", NAMES)
def test_bounds_on_the_encoding_hold_the_definition(name):
    image, builder = np.moveaxis(IMAGES[0], 0, -1), Builder(1)
    graph = builder.graph(make(name).encode(image, builder.tensor(0)).reshape(-1))
    for low, high in [(0, 1), (0, 1e-3), (0.2, 0.21), (0.7, 0.8), (0.99, 1), (1, 1)]:
        images = np.array([make(name).apply(image, e).ravel() for e in np.linspace(low, high, 50)])
        for symbols in (0, 1):
            with numerics():
                region = Box(np.array([[low]], float), np.array([[high]], float))
                lower, upper = propagate(graph, region, {}, symbols).bounds[graph.output]
            assert (lower <= images + 1e-14).all() and (images - 1e-14 <= upper).all()


@pytest.mark.parametrize("name", NAMES)
def test_proofs_agree_with_a_dense_sweep(name):
    epsilons = np.linspace(0, 1, 1001)
    for image, found in zip(IMAGES, polypath.context(NETWORK, IMAGES, name), strict=True):
        sweep = [
            np.moveaxis(make(name).apply(np.moveaxis(image, 0, -1), e), -1, 0) for e in epsilons
        ]
        wrong = epsilons[outputs_of(NETWORK, sweep).argmax(1) != found.label]
        if len(wrong):
            assert wrong[0] - 0.0031 < found.proved < found.failing <= wrong[0] + 1e-4
            assert outputs_of(NETWORK, found.counterexample).argmax() == found.counterexample_class
        else:
            assert (found.proved, found.failing) == (1, None)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chain", ["line", "input-split"])
def test_the_proof_finds_a_failure_that_bisection_steps_over(name, chain):
    """The rival wins only while the first pixel is within 1e-5 of its value at epsilon = 0.3."""
    image = np.array([[0.4, 0.9], [0.8, 0.7]])
    level = make(name).apply(image[..., None], 0.3)[0, 0, 0]
    first = (np.outer([1, 0, 0, 0], [1, -1]), [-level, level])
    network = dense([first, ([[1], [1]], [0]), ([[1, 0]], [0, 1e-5])], shape=[1, 1, 2, 2])
    (found,) = polypath.context(network, image, name, chain=chain)
    assert found.bisected is None
    assert found.proved == 0.298 and found.failing == pytest.approx(0.3, abs=3e-4)


@dataclass(frozen=True)
class Dim:
    def apply(self, image, epsilon):
        return image * (1 - epsilon)


class WrongDim(Dim):
    def encode(self, image, epsilon):
        return image * (1 - epsilon / 2)


def test_plugins_perturbations_and_the_best_model_for_each_range():
    registry = polypath.Registry({"own": plugin(perturbations={"dim": Dim, "wrong": WrongDim})})
    # Both call an image class 0 above some brightness. The first is wrong on a bright one.
    models = [
        dense([([[1, 1]] * 4, [0, -3.8]), ([[1, 0], [-100, 0]], [0, 0.4])], shape=[1, 2, 2]),
        dense([([[1, 0]] * 4, [0, 2])], shape=[1, 2, 2]),
    ]
    images = np.array([0.8, 1]).reshape(2, 1, 1) * np.ones((2, 2))
    found = polypath.context(models, images, "dim", labels=[0, 0], registry=registry)
    assert [f.failing for f in found] == pytest.approx([0.875, 0, 0.375, 0.5], abs=0.002)
    assert found[0].proved is None
    assert polypath.best_models(found) == [(0, 0.49, "test (2)"), (0.5, 1, "test")]
    with pytest.raises(polypath.InputError, match="encode and apply differ"):
        polypath.context(models, images, "wrong", registry=registry)
