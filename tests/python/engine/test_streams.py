"""A step runs on the current stream. A CPU's streams do nothing, so only a GPU can fail this."""

import pytest
import torch

from helpers import METHODS, assert_identical, make_model, noise


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("method", ["mini", "sketch8", "galore", "adamw"])
def test_training_on_a_busy_side_stream_gives_the_same_bits(device, method, in_backward):
    module = torch.get_device_module(device)
    inputs = noise((32, 24), 0).to(device)
    ballast = torch.zeros((4096, 4096) if device.type == "cuda" else (4, 4), device=device)

    def trained(stream):
        model = make_model(device)
        opt = METHODS[method](model, lr=1e-2, min_8bit_size=0)
        if in_backward:
            opt.step_in_backward()
        module.synchronize()
        with module.stream(stream):
            for _ in range(5):
                # A kernel on any other stream would overtake this, and read no gradient yet.
                delayed = inputs + (ballast @ ballast @ ballast)[0, 0]
                model(delayed).square().mean().backward()
                opt.step()
                opt.zero_grad()
            assert opt.skipped_updates == 0
        module.synchronize()
        return [param.detach() for param in model.parameters()]

    assert_identical(trained(module.Stream()), trained(module.current_stream()))
