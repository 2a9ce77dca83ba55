"""The reference itself against the published optimizers, so that it is a fair judge."""

import pytest
import torch

from helpers import change_error, error_against, make_params, set_grads
from slimstep import _reference as reference


def test_reference_adamw_is_torchs():
    (p,) = make_params([(21, 13)], dtype=torch.float64)
    options = {"lr": 1e-2, "eps": 0.1, "weight_decay": 2.0}
    assert error_against(reference.AdamW(p, **options), torch.optim.AdamW([p], **options)) < 1e-12


def test_reference_adam_is_apollo_torchs_unprojected_rule():
    apollo_torch = pytest.importorskip("apollo_torch")
    (p,) = make_params([(21, 13)], dtype=torch.float64)
    options = {"lr": 1e-2, "eps": 0.1, "weight_decay": 2.0}
    peer = apollo_torch.APOLLOAdamW([p], **options)
    assert error_against(reference.Adam(p, **options), peer) < 1e-12


@pytest.mark.parametrize("shape", [(40, 24), (24, 40), (32, 32)], ids=str)
@pytest.mark.parametrize("scale_type", ["channel", "tensor"])
@pytest.mark.parametrize("flag", ["scale_front", "disable_nl", "correct_bias"])
def test_reference_apollo_is_apollo_torchs(shape, scale_type, flag):
    apollo_torch = pytest.importorskip("apollo_torch")
    (p,) = make_params([shape])
    start = p.detach().clone()
    options = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 2.0, "correct_bias": False, flag: True}
    scaling = {"scale_type": scale_type, "scale": 4.0, "proj_type": "std"}
    group = {"params": [p], "rank": 4, "proj": "svd", "update_proj_gap": 10, **scaling}
    peer = apollo_torch.APOLLOAdamW([group], **options)
    model = reference.Apollo(p, **options, **scaling)
    for step in range(10):
        set_grads(peer, step)
        if step == 0:
            basis = reference.svd_basis(p.grad, 4, reference.side(*shape))
        model.step(p.grad, basis)
        peer.step()
    assert change_error(p, model.weight, start) < 1e-4


def test_reference_philox_gives_the_published_known_answers():
    zeros = torch.zeros(4, dtype=torch.int64)
    assert reference.philox(zeros, 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = reference.philox(zeros + 2**32 - 1, -1)
    assert ones.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
