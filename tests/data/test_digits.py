import torch
from pytest import approx

from cockpit.data import load_digits


def test_every_image_is_in_exactly_one_split():
    data = load_digits()
    assert [len(split) for split in data] == [1249, 249, 299]
    images = torch.cat([split.images for split in data])
    assert images.unique(dim=0).shape == (1797, 1, 8, 8)
    counts = torch.cat([split.labels for split in data]).bincount()
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert data.classes == 10


def test_all_splits_are_standardised_by_the_training_pixels():
    data = load_digits()
    assert float(data.train.images.mean()) == approx(0, abs=1e-5)
    assert float(data.train.images.std()) == approx(1)
    assert torch.equal(data.test.images.unique(), data.train.images.unique())


def test_loading_is_repeatable_and_draws_no_global_random_numbers():
    state = torch.get_rng_state()
    assert torch.equal(load_digits().valid.images, load_digits().valid.images)
    assert torch.equal(torch.get_rng_state(), state)
