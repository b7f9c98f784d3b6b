import pytest
import torch

from flowguard.attacks.procedural.open import OPEN
from flowguard.attacks.procedural.paint import BATCH
from flowguard.attacks.procedural.sealed import SEALED
from flowguard.attacks.procedural.steerable import PARAMETERS, render

SHAPE = (3, 32, 32)
FAMILIES = [*OPEN.values(), *SEALED.values()]

# Numbers keep the sealed names out of test reports.
every_family = pytest.mark.parametrize("family", FAMILIES, ids=range(len(FAMILIES)))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_half_of_the_families_are_sealed():
    assert (len(OPEN), len(SEALED), len(OPEN | SEALED)) == (6, 6, 12)


@every_family
@pytest.mark.parametrize(
    ("count", "shape"),
    [(0, SHAPE), (1, SHAPE), (BATCH + 1, (1, 8, 8)), (3, (3, 9, 41)), (2, (1, 50, 11))],
)
def test_any_count_and_size_stays_in_range(family, count, shape):
    pictures = family(count, shape, seeded())
    assert pictures.shape == (count, *shape)
    assert pictures.dtype == torch.float32
    assert (pictures.abs() <= 1).all()


@every_family
def test_only_the_given_generator_decides(family):
    state = torch.get_rng_state()
    first, again, other = (family(2, SHAPE, seeded(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@every_family
def test_pictures_vary_and_have_a_photographs_statistics(family):
    pictures = family(32, SHAPE, seeded())
    assert torch.pdist(pictures.flatten(1)).min() > 5
    assert torch.corrcoef(pictures.transpose(0, 1).flatten(1)).min() > 0.6
    amplitude = torch.fft.rfft2(pictures).abs().mean((0, 1))
    # Over two octaves, 1/f falls by a factor of 4.
    assert 2.5 < amplitude[2, 2] / amplitude[8, 8] < 16


@pytest.mark.parametrize("shape", [SHAPE, (1, 8, 13)])
def test_every_parameter_steers(shape):
    parameters = torch.randn(4, PARAMETERS, generator=seeded(), requires_grad=True)
    render(parameters, shape).square().sum().backward()
    assert parameters.grad.isfinite().all()
    assert parameters.grad.abs().sum(0).min() > 0


def test_gradients_lead_towards_a_target():
    parameters, goal = torch.randn(2, 4, PARAMETERS, generator=seeded())
    parameters, target = parameters.clone().requires_grad_(), render(goal, SHAPE)
    optimiser, losses = torch.optim.Adam([parameters], lr=0.1), []
    for _ in range(20):
        losses.append((render(parameters, SHAPE) - target).square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 3
