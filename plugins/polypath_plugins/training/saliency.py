"""The Jacobian-based saliency map attack (Papernot et al.), which distillation aims to stop."""

import math

import torch

from polypath_plugins.training.examples import Examples
from polypath_plugins.training.network import Network

BUDGET = 1 / 7  # of the features, which is the 112 pixels of the original experiment
_CANDIDATES = 32  # features among which the best pair is sought


def saliency_success(network: Network, examples: Examples, on_logits: bool) -> float:
    """The share of attacks, one for each input and wrong class, that reach their class.

    Each step whitens the two features that do most for the target and against the other classes.
    As published, the attack looks at the softmax's output, at temperature 1.
    """
    offsets = torch.arange(1, min(examples.classes, 10))
    targets = ((examples.y[:, None] + offsets) % examples.classes).ravel()
    x, reached = examples.x.flatten(1).repeat_interleave(len(offsets), 0), 0
    white = examples.clip[1] if examples.clip else float(x.max())
    total, steps = len(x), math.ceil(BUDGET * x.shape[1] / 2)
    for step in range(steps + 1):
        logits = network.eval()(x.requires_grad_().view(-1, *examples.shape))
        going = logits.argmax(1) != targets
        reached += int((~going).sum())
        if step == steps or not going.any():
            break
        scores = logits if on_logits else logits.softmax(1)
        is_target = torch.nn.functional.one_hot(targets, examples.classes)
        (gain,) = torch.autograd.grad((scores * is_target).sum(), x, retain_graph=on_logits)
        # Probabilities add up to 1, so there the others lose just what the target gains.
        loss = -torch.autograd.grad((scores * (1 - is_target)).sum(), x)[0] if on_logits else gain
        x = x.detach()
        merit = (gain + loss).masked_fill(x >= white, -math.inf)
        best, top = merit.topk(min(_CANDIDATES, x.shape[1]))
        gain, loss = (
            effect.gather(1, top).double().masked_fill(best.isinf(), -1e30)
            for effect in (gain, loss)
        )
        gain, loss = ((effect[:, None] + effect[..., None]).clamp_min(0) for effect in (gain, loss))
        saliency, pair = (gain * loss).triu(1).flatten(1).max(1)
        chosen = top.gather(1, torch.stack([pair // top.shape[1], pair % top.shape[1]], 1))
        going &= saliency > 0
        x, targets = x.scatter(1, chosen, white)[going], targets[going]
    return reached / total
