import torch

from cockpit.data import Split

SPLIT = Split(torch.arange(10.0).view(10, 1, 1, 1), torch.arange(10))


def test_an_epoch_has_full_batches_without_repeats():
    images, labels = zip(*SPLIT.epoch(3), strict=True)
    assert [len(batch) for batch in labels] == [3, 3, 3]
    assert len(torch.cat(labels).unique()) == 9
    assert torch.cat(images).flatten().tolist() == torch.cat(labels).tolist()


def test_a_sample_is_at_most_the_split():
    images, labels = SPLIT.sample(99)
    assert sorted(labels.tolist()) == list(range(10))
    assert images.flatten().tolist() == labels.tolist()
    assert len(SPLIT.sample(4)[1]) == 4
