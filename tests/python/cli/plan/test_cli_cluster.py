"""`slimstep plan --devices`, and the fewest devices that a large model needs."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from slimstep.cli.common.configs import outline
from slimstep.cli.common.layout import RankLayout, require_supported
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.plan import cluster_activations, cluster_report

pytest.importorskip("transformers")

GB = 10**9
SMALL = "--model small --optimizer adamw"
TINY = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def layouts(plan, monkeypatch):
    """Every one that fits, by (dp, fsdp, tp, pp)."""
    monkeypatch.setattr(cluster_report, "_ROWS", 10_000)

    def layouts(flags):
        rows = plan(flags)["predictions"][0]["layouts"]
        return {(row["dp"], row["fsdp"], row["tp"], row["pp"]): row for row in rows}

    return layouts


def test_a_trillion_parameters_get_the_reference_row_and_one_for_each_optimizer(command):
    status, out, _ = command("plan --model gpt-1t --dtype bf16")
    table = out[out.index("The fewest devices of 64.00 GB, predicted") :]
    assert status == 0
    assert re.search(r"^reference: Frontier paper .* 14\.1\d TB +14\.0 +221$", table, re.M)
    devices = {name: re.search(rf"^{name} .* (\d+)$", table, re.M)[1] for name in OPTIMIZERS}
    # 2 bytes each for a weight and its gradient, and for each of AdamW's moments.
    assert (devices["apollo-mini"], devices["adamw"]) == ("64", "127")


@pytest.mark.parametrize(("model", "billions"), [("gpt-22b", 22), ("gpt-175b", 175)])
def test_a_gpt_has_the_size_in_its_name(plan, model, billions):
    result = plan(f"--model {model} --optimizer adamw --memory 80GB")
    assert result["parameters"] // GB == billions
    (adamw,) = result["fewest_devices"]["optimizers"]
    assert adamw["devices"] == math.ceil(16 * result["parameters"] / (80 * GB))


def test_a_large_cluster_gets_a_few_layouts_that_fit(plan):
    result = plan(
        "--model gpt-175b --dtype bf16 --seq-len 2048 --devices 1024 --memory 64GB "
        "--optimizer adamw apollo-mini"
    )
    adamw, mini = result["predictions"]
    assert len(adamw["layouts"]) == 6 < adamw["layouts_that_fit"] < mini["layouts_that_fit"]
    for row in adamw["layouts"] + mini["layouts"]:
        assert row["dp"] * row["fsdp"] * row["tp"] * row["pp"] == 1024
        assert row["batch"] * row["accumulate"] == 1024
        assert row["peak_bytes"] <= 63 * GB
        assert row["tp"] <= 8


def test_train_takes_every_layout_and_cuts_the_step_as_planned(layouts):
    rows = layouts("--model llama-130m --optimizer adamw --devices 24 --batch 36 --accumulate 2")
    assert {tp for _, _, tp, _ in rows} == {1, 2, 4}
    for sizes, row in rows.items():
        layout, settings = RankLayout(*sizes), Settings(model="llama-130m", batch=36, accumulate=2)
        require_supported(layout, settings)
        assert row["batch"] == layout.micro_batch(settings) * layout.data_ranks
        assert row["batch"] * row["accumulate"] == 72


def test_tensor_parallelism_stays_within_a_node(layouts):
    def widths(flags):
        return {tp for _, _, tp, _ in layouts(f"{SMALL} {flags}")}

    assert widths("--devices 12 --node-size 4") == {1, 2, 4}
    # Groups of 4 would lie across nodes of 6.
    assert widths("--devices 12 --node-size 6") == {1, 2}
    assert widths("--devices 4 --node-size 6") == {1, 2, 4}


def test_only_groups_that_span_nodes_send_across_them(layouts):
    row = layouts(f"{SMALL} --devices 8 --node-size 4")[2, 2, 2, 1]
    assert 0 < row["bytes_sent_across_nodes"] == row["bytes_sent_by_axis"]["dp"] < row["bytes_sent"]


def test_the_idle_share_falls_with_the_micro_batches(layouts):
    rows = layouts(f"{SMALL} --devices 2 --batch 2 --accumulate 3")
    assert (rows[1, 1, 1, 2]["idle_share"], rows[2, 1, 1, 1]["idle_share"]) == (1 / 4, 0)
    recut = layouts(f"{SMALL} --devices 2 --batch 6 --seq-len 4096")[1, 1, 1, 2]
    assert (recut["batch"], recut["accumulate"], recut["idle_share"]) == (1, 6, 1 / 7)
    # Short sequences are not worth a micro-batch each.
    assert layouts(f"{SMALL} --devices 2 --batch 6 --seq-len 16")[1, 1, 1, 2]["batch"] == 3


def test_the_best_layout_replicates_until_memory_is_short(layouts):
    flags = "--model llama-350m --optimizer adamw --devices 8 --batch 512 --seq-len 256"
    best, row = next(iter(layouts(flags).items()))
    assert (best, row["accumulate"]) == ((8, 1, 1, 1), 1)
    best, row = next(iter(layouts(f"{flags} --memory 16GB").items()))
    assert (best, row["accumulate"] > 1) == ((8, 1, 1, 1), True)
    assert next(iter(layouts(f"{flags} --memory 6GB"))) != (8, 1, 1, 1)


@pytest.mark.parametrize("flags", ["--batch 8", "--batch 1", "--checkpoint-activations --batch 2"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_cluster_of_one_agrees_with_the_plan_for_one_device(plan, layouts, flags, accumulate):
    flags += f" --model llama-60m --optimizer galore --accumulate {accumulate}"
    alone, row = plan(flags)["predictions"][0], layouts(f"{flags} --devices 1")[1, 1, 1, 1]
    assert row["peak_bytes"] == pytest.approx(alone["peak_bytes"], rel=0.03)
    assert (row["state_bytes"], row["bytes_sent"]) == (alone["state_bytes"], 0)


@pytest.mark.parametrize("tp", [1, 4])
def test_a_checkpointed_layer_keeps_its_input_and_nothing_else(tp):
    model = outline("llama-7b", 128, torch.bfloat16)
    traced = cluster_activations.trace(model, 128, checkpointed=True, tp=tp)
    assert traced.kept == 32 * 128 * 4096 * 2


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt2"}, {"dp", "fsdp"}),
        ({"model_type": "mamba"}, {"dp", "fsdp"}),
        ({"model_type": "llama", "num_hidden_layers": 1}, {"dp", "fsdp", "tp"}),
        ({"model_type": "mixtral", "num_key_value_heads": 2}, {"dp", "fsdp"}),
        ({"model_type": "llama", "tie_word_embeddings": True}, {"dp", "fsdp", "tp"}),
        ({"model_type": "llama", "num_key_value_heads": 1}, {"dp", "fsdp", "pp"}),
    ],
)
def test_other_models_get_only_the_layouts_that_train_has_for_them(layouts, config, expected):
    Path("config.json").write_text(json.dumps(TINY | config))
    rows = layouts("--model . --optimizer galore --devices 2").values()
    assert {axis for row in rows for axis in row["bytes_sent_by_axis"] if row[axis] > 1} == expected


def test_radius_is_planned_for_adamw_and_replicas_only(plan):
    predictions = plan("--model small --devices 4 --radius")["predictions"]
    found = [(each["optimizer"], [row["dp"] for row in each["layouts"]]) for each in predictions]
    assert found == [("adamw", [4]), ("adamw-8bit", [4])]


def test_the_summary_says_that_it_predicts_and_when_nothing_fits(command):
    status, out, _ = command(f"plan {SMALL} --devices 2")
    assert (status, out.startswith("Predicted layouts")) == (0, True)
    assert len(re.findall(r"^adamw .*% ", out, re.M)) == 4
    status, out, _ = command(f"plan {SMALL} --devices 2 --memory 1GB")
    assert (status, "No layout fits for adamw" in out, "more --devices" in out) == (0, True, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan --model gpt-2t", "gpt-1t"),
        ("train --model gpt-1t", "plan only"),
        (f"plan {SMALL} --devices 0", "whole number"),
        (f"plan {SMALL} --devices 2 --node-size 0", "whole number"),
        (f"plan {SMALL} --node-size 4", "--node-size needs --devices"),
        (f"plan {SMALL} --radius", "--radius needs --devices"),
        (f"plan {SMALL} --devices 2 --radius 1.5", "at most 1"),
        ("plan --model small --devices 2 --radius --optimizer apollo", "not apollo"),
        (f"plan {SMALL} --devices 2 --ddp", "--ddp"),
        (f"plan {SMALL} --devices 2 --int8-weights", "--int8-weights"),
        (f"plan {SMALL} --devices 2 --step-in-backward", "--step-in-backward"),
        (f"plan {SMALL} --devices 7 --batch 16", "multiple of 7"),
    ],
)
def test_bad_input_gets_one_line(command, line, cause):
    status, out, err = command(line)
    assert (status != 0, out, len(err.splitlines())) == (True, "", 1), err
    assert cause in err
