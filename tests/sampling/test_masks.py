import random

import numpy as np
import pytest
import torch

from tokenrail.sampling import masks


@pytest.mark.parametrize("most_bytes", [1, 3000, masks.MOST_BYTES])
def test_each_row_finds_its_mask_whatever_came_before(most_bytes, monkeypatch):
    monkeypatch.setattr(masks, "MOST_BYTES", most_bytes)
    table, rng = masks.MaskTable(torch.device("cpu")), random.Random(0)

    def words():
        return np.array([rng.getrandbits(31) for _ in range(rng.randint(8, 10))], np.int32)

    shared = [(words(), number) for number in range(300)]
    for _ in range(200):
        asked = rng.choices(shared, k=rng.randint(1, 30))
        asked += [(words(), None) for _ in range(rng.choice([0, 0, 5]))]
        rng.shuffle(asked)
        rows = table.rows_of(*map(list, zip(*asked, strict=True)))
        for (expected, _), found in zip(asked, table.bitmask[rows].numpy(), strict=True):
            assert found.tolist() == [*expected, *[0] * (len(found) - len(expected))]
    assert len(table.bitmask) <= max(most_bytes // 32, 35)
