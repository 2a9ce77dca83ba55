"""`torchrun -m slimstep train`: real processes on loopback, beside the run of one process."""

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from source_models import save_sources

from slimstep._optim import roles
from slimstep.cli import main
from slimstep.cli.common.models import MODELS, build_model, first_weights
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.train import main as train

transformers = pytest.importorskip("transformers")
pytest.importorskip("rich")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# The validation text has 7 windows, which neither fill a batch nor divide among the ranks.
QUICK = "--steps 6 --batch 12 --seq-len 16 --text text.txt --valid-text valid.txt"
ADAMW = f"{QUICK} --optimizer adamw"
RUNS = {
    "mini": QUICK,
    "slim": f"{QUICK} --optimizer slim --max-grad-norm 0.5",
    "apollo": f"{QUICK} --optimizer apollo --accumulate 2",
    "galore": f"{QUICK} --optimizer galore --rank 8 --checkpoint-activations",
    "no_hold": f"{QUICK} --optimizer slim --accumulate 2 --step-in-backward --no-hold-gradients",
    "8bit": f"{QUICK} --optimizer adamw-8bit",
    "bf16": f"{QUICK} --dtype bf16",
    "gpt2": f"{QUICK} --model gpt2-source --lr 0.01",
    "llama": f"{QUICK} --model llama-source --lr 0.01",
    "tied": f"{QUICK} --model tied-source --lr 0.01",
    "dropout": f"{QUICK} --model dropout-source --lr 0.01",
    "unused": f"{QUICK} --model unused-source --lr 0.01",
    "adaptive": f"{QUICK} --adaptive-batch 0.1",
    "radius": f"{ADAMW} --accumulate 2 --radius --radius-interval 4",
}
TWO = [
    ("apollo", ""),
    ("apollo", "--fsdp 2"),
    ("apollo", "--tp 2"),
    ("apollo", "--pp 2"),
    ("mini", "--pp 2"),
    ("slim", "--pp 2"),
    ("slim", "--tp 2"),
    ("galore", "--fsdp 2"),
    ("galore", "--tp 2"),
    ("galore", "--pp 2"),
    ("no_hold", "--fsdp 2"),
]
EIGHT = [
    ("apollo", "--fsdp 2 --tp 2 --pp 2"),
    ("apollo", "--fsdp 2 --tp 2"),
    ("apollo", "--tp 2 --pp 2"),
    ("no_hold", "--fsdp 2 --tp 2"),
]
TUNED = [("gpt2", ""), ("gpt2", "--fsdp 2"), ("llama", "--pp 2"), ("tied", "--tp 2")]
RESUMED = [*TWO[:4], ("8bit", "--fsdp 2"), ("bf16", "--fsdp 2"), ("dropout", "--pp 2")]
RESUMED += [("slim", "--fsdp 2"), ("adaptive", ""), ("unused", "--fsdp 2")]


def name_of(run, layout, *more):
    return "_".join([run, layout.replace("-", "").replace(" ", "") or "dp", *more])


def whole_run(run, layout):
    return {name_of(run, layout): (f"{RUNS[run]} {layout}", None)}


def broken_run(run, layout):
    stopped = name_of(run, layout, "stopped")
    return {
        stopped: (f"{RUNS[run]} {layout}", "stop_in_step_3"),
        name_of(run, layout, "resumed"): (f"--resume {stopped}", None),
    }


def torchrun(size, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(size), *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    try:
        return process.communicate(timeout=900)
    finally:
        process.terminate()  # torchrun passes it on to its ranks.


def launch_runs(size, runs, *, fails=False):
    """`runs` maps each --out folder to its flags, and to what `cli_ranks` does on the last rank."""
    listed = {
        name: (["--out", name, *flags.split()], event) for name, (flags, event) in runs.items()
    }
    Path("runs.json").write_text(json.dumps(listed))
    process = torchrun(size, str(Path(__file__).with_name("cli_ranks.py")), "runs.json")
    _, err = finish(process)
    assert (process.returncode != 0) == fails, err
    assert Path(f"{list(runs)[-1 - fails]}.0.json").exists(), err
    return err


def record(name, rank=0):
    return json.loads(Path(f"{name}.{rank}.json").read_text())


def result(name):
    assert record(name)["out"], record(name)["err"]
    return json.loads(record(name)["out"])


def run_alone(name, flags, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["train", "--out", name, *flags.split(), "--json"]) == status
    Path(f"{name}.0.json").write_text(json.dumps({"out": out.getvalue()}))
    return name


def alone(run):
    return run if Path(run).exists() else run_alone(run, RUNS[run])


def saved(name):
    return torch.load(f"{name}/checkpoint.pt")


def weights(name):
    if "model" in saved(name):
        return saved(name)["model"]
    folder = Path(name, saved(name)["shards"])
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key.removeprefix("model."): torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if key.startswith("model.")
    }
    dcp.load({"model": tensors}, checkpoint_id=folder, no_dist=True)
    return tensors


def starting_weights(name):
    model = saved(name)["settings"]["model"]
    if model not in MODELS:
        return transformers.AutoModelForCausalLM.from_pretrained(model).state_dict()
    torch.manual_seed(0)
    return build_model(MODELS[model], 16, torch.float32, torch.device("cpu")).state_dict()


def assert_follows(name, reference):
    for key in ("training_loss", "validation_loss", "parameters"):
        assert result(name)[key] == pytest.approx(result(reference)[key], rel=1e-4), key
    torch.testing.assert_close(saved(name)["losses"], saved(reference)["losses"], rtol=1e-4, atol=0)
    actual, expected, start = weights(name), weights(reference), starting_weights(reference)
    assert actual.keys() == expected.keys()
    error, change = (
        torch.cat([(other[key] - expected[key]).flatten() for key in expected]).norm()
        for other in (actual, start)
    )
    assert error < 2e-3 * change


def assert_same_bits(name, reference):
    assert result(name)["validation_loss"] == result(reference)["validation_loss"]
    torch.testing.assert_close(weights(name), weights(reference), rtol=0, atol=0)


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("runs"))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        text = " ".join(str(number**2) for number in range(2000))
        Path("text.txt").write_text(text)
        Path("valid.txt").write_text(text[500:620])
        save_sources()
        yield


@pytest.fixture(scope="module")
def stopped_alone(folder):
    """A checkpoint.pt of one process, from the middle of the run."""
    gradients = train.Training._gradients

    def interrupted(self, sequences):
        if self.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return gradients(self, sequences)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train.Training, "_gradients", interrupted)
        with pytest.MonkeyPatch.context() as earlier:
            # With every matrix as a target, the head is projected too.
            earlier.setattr(roles, "_listed", lambda _: ["weight"])
            run_alone("sorted_otherwise", RUNS["apollo"], status=143)
        return run_alone("stopped_alone", f"{RUNS['apollo']} --step-in-backward", status=143)


@pytest.fixture(scope="module")
def two_ranks(stopped_alone):
    runs = {}
    for case in [*TWO, *TUNED, *RESUMED, ("radius", "")]:
        runs |= whole_run(*case)
    for case in [*RESUMED, ("radius", "")]:
        runs |= broken_run(*case)
    for _, layout in TWO[:4]:
        runs[name_of("from_one", layout)] = (f"--resume {stopped_alone} {layout}", None)
    text = f"--text {Path('text.txt').absolute()}"
    runs |= {
        "otherwise_fsdp2": ("--resume sorted_otherwise --fsdp 2", None),
        "otherwise_fsdp2_stopped": ("--resume sorted_otherwise --fsdp 2", "stop_in_step_4"),
        "tp_to_pp": ("--resume apollo_tp2_stopped --pp 2", None),
        "pp_to_fsdp": ("--resume apollo_pp2_stopped --fsdp 2", None),
        "dense_radius": (f"{RUNS['radius']} --radius 1", None),
        "counted": (f"{ADAMW} --accumulate 3", "count_reductions"),
        "periodic": (f"{QUICK} --steps 2 --plot periodic.svg", "fast_clock"),
        "full": (f"{QUICK} --steps 2", None),
        "full_again": ("--resume full --out full --steps 3", "full_disk"),
        "other_text": (QUICK, "other_text"),
        "taken": (f"{QUICK} --out full", None),
        "unshared": (f"--steps 2 {text}", "own_disk"),
    }
    launch_runs(2, runs)


@pytest.fixture(scope="module")
def three_ranks(two_ranks):
    """Ends with a rank killed, and returns what torchrun said."""
    shutil.copytree("apollo_fsdp2_stopped", "killed")
    runs = {
        "three": (RUNS["apollo"], None),
        "three_stopped": (RUNS["apollo"], "stop_in_step_3"),
        "three_resumed": ("--resume three_stopped", None),
        "two_to_three": ("--resume apollo_fsdp2_stopped --fsdp 3", None),
        "8bit_to_three": ("--resume 8bit_fsdp2_stopped --fsdp 3", None),
        "radius_to_three": ("--resume radius_dp_stopped", None),
        "killed": ("--resume killed --fsdp 3", "die_in_save"),
    }
    return launch_runs(3, runs, fails=True)


@pytest.fixture(scope="module")
def eight_ranks(folder):
    runs = {}
    for case in EIGHT:
        runs |= whole_run(*case)
    launch_runs(8, runs | broken_run(*EIGHT[0]))


@pytest.mark.parametrize(("run", "layout"), TWO)
def test_two_ranks_follow_one_process(two_ranks, run, layout):
    assert_follows(name_of(run, layout), alone(run))


@pytest.mark.parametrize(("run", "layout"), EIGHT)
def test_eight_ranks_follow_one_process(eight_ranks, run, layout):
    assert result(name_of(run, layout))["ranks"] == 8
    assert_follows(name_of(run, layout), alone(run))


@pytest.mark.parametrize("layout", ["--fsdp 2", "--tp 2", "--pp 2"])
def test_a_rank_holds_half_of_the_state(two_ranks, layout):
    share = result(name_of("apollo", layout))["adamw_state_bytes"]
    assert share == pytest.approx(result(alone("apollo"))["adamw_state_bytes"] / 2, rel=0.01)


@pytest.mark.parametrize(("run", "layout"), TUNED)
def test_fine_tuning_follows_one_process_and_writes_the_whole_model(two_ranks, run, layout):
    name = name_of(run, layout)
    assert_follows(name, alone(run))
    written = transformers.AutoModelForCausalLM.from_pretrained(name).state_dict()
    torch.testing.assert_close(written, weights(name), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_first_weights_drawn_one_at_a_time_are_those_of_the_whole_model(dtype):
    arguments = (MODELS["small"], 16, dtype, torch.device("cpu"))
    torch.manual_seed(3)
    model = build_model(*arguments)
    torch.manual_seed(3)
    drawn = {name: tensor.clone() for name, tensor in first_weights(*arguments)}
    expected = dict(model.named_parameters()) | dict(model.named_buffers())
    torch.testing.assert_close(drawn, expected, rtol=0, atol=0)


def test_accumulating_sends_the_gradients_once_a_step(two_ranks):
    assert record("counted", 1)["reduced_elements"] == 6 * result("counted")["parameters"]


def test_only_rank_0_prints(two_ranks):
    first, second = record("periodic"), record("periodic", 1)
    assert "Ranks      2, as --dp 2" in first["err"] and "step 2/2" in first["err"]
    assert (second["out"], second["err"]) == ("", "")
    assert Path(result("periodic")["plot"]).exists()


def test_one_ranks_clock_has_all_save_and_one_set_of_shards_stays(two_ranks):
    assert record("periodic")["saved_steps"] == [1, 2, 2]
    assert set(os.listdir("periodic")) == {"checkpoint.pt", saved("periodic")["shards"]}


@pytest.mark.parametrize(("run", "layout"), [*RESUMED, ("radius", "")])
def test_one_ranks_signal_stops_all_and_they_resume_with_the_same_bits(two_ranks, run, layout):
    stopped = name_of(run, layout, "stopped")
    assert (record(stopped)["status"], result(stopped)["steps_done"]) == (143, 3)
    assert_same_bits(name_of(run, layout, "resumed"), name_of(run, layout))


def test_three_replicas_resume_with_the_same_bits(three_ranks):
    """Unlike a sum of two, theirs depends on its order."""
    assert_same_bits("three_resumed", "three")


def test_eight_ranks_resume_with_the_same_bits_and_in_one_process(eight_ranks):
    assert_same_bits(name_of(*EIGHT[0], "resumed"), name_of(*EIGHT[0]))
    resumed = run_alone("eight_to_one", f"--resume {name_of(*EIGHT[0], 'stopped')}")
    assert_follows(resumed, alone("apollo"))


@pytest.mark.parametrize(
    "name", ["tp_to_pp", "pp_to_fsdp", *(name_of("from_one", layout) for _, layout in TWO[:4])]
)
def test_a_run_goes_on_in_another_layout(two_ranks, name):
    assert "after step 3" in record(name)["err"]
    assert_follows(name, alone("apollo"))


def test_a_run_goes_on_with_three_uneven_shards(three_ranks):
    assert_follows("two_to_three", alone("apollo"))


@pytest.mark.parametrize(
    ("layout", "savers"), [("", ""), ("--fsdp 2", "--step-in-backward"), ("--pp 2", "")]
)
def test_a_run_goes_on_in_one_process_and_leaves_no_shards(two_ranks, layout, savers):
    name = name_of("to_one", layout + savers)
    shutil.copytree(name_of("apollo", layout, "stopped"), name)
    assert_follows(run_alone(name, f"--resume {savers}"), alone("apollo"))
    assert os.listdir(name) == ["checkpoint.pt"]


def test_a_run_that_was_sorted_otherwise_goes_on_so_in_any_layout(two_ranks):
    for name in (
        "otherwise_fsdp2",
        run_alone("otherwise_again", "--resume otherwise_fsdp2_stopped"),
    ):
        assert_follows(name, run_alone(f"{name}_alone", "--resume sorted_otherwise"))


def test_8bit_state_goes_on_at_other_sizes_with_the_same_loss(three_ranks):
    expected = result(alone("8bit"))["validation_loss"]
    for name in ("8bit_to_three", run_alone("8bit_to_one", "--resume 8bit_fsdp2_stopped")):
        assert result(name)["validation_loss"] == pytest.approx(expected, rel=2e-3)


def test_a_rank_killed_in_a_save_leaves_the_last_checkpoint_whole(three_ranks):
    assert "SIGKILL" in three_ranks
    assert len(list(Path("killed").glob("*.shards"))) == 2
    assert saved("killed")["step"] == 3
    assert_follows(run_alone("killed", "--resume"), alone("apollo"))
    assert os.listdir("killed") == ["checkpoint.pt"]


def test_one_ranks_full_disk_leaves_the_last_checkpoint_whole(two_ranks):
    assert [record("full_again", rank)["status"] for rank in (0, 1)] == [1, 1]
    assert "No space left" in record("full_again")["err"].splitlines()[-1]
    assert set(os.listdir("full")) == {"checkpoint.pt", saved("full")["shards"]}
    assert result(run_alone("after_full", "--resume full"))["steps_done"] == 2


@pytest.mark.parametrize(
    ("name", "cause"), [("taken", "already holds a run"), ("unshared", "that all ranks share")]
)
def test_a_folder_that_one_rank_finds_unfit_stops_all(two_ranks, name, cause):
    assert [record(name, rank)["status"] for rank in (0, 1)] == [1, 1]
    assert cause in record(name)["err"]


def test_ranks_with_different_texts_are_refused(two_ranks):
    assert [record("other_text", rank)["status"] for rank in (0, 1)] == [1, 1]
    assert "ranks 0 and 1 differ in --text" in record("other_text")["err"]


def test_a_copy_of_the_checkpoint_keeps_its_shards(two_ranks):
    shutil.copytree("apollo_fsdp2_stopped", "copied")
    shutil.copy("copied/checkpoint.pt", "copied/best.pt")
    run_alone("copied", "--resume")
    assert_follows(run_alone("from_best", "--resume copied/best.pt"), alone("apollo"))


def test_damaged_shards_are_named(two_ranks, refusal):
    shutil.copytree("apollo_fsdp2_stopped", "damaged")
    shards = Path("damaged", saved("damaged")["shards"])
    os.truncate(shards / "__1_0.distcp", 1000)
    assert f"cannot resume from {shards}: __1_0" in refusal("--resume", "damaged")
    os.truncate(shards / ".metadata", 1000)
    assert "its index is damaged" in refusal("--resume", "damaged")
    shutil.rmtree(shards)
    assert f"{shards}, which is missing" in refusal("--resume", "damaged")


def test_radius_sends_its_share_and_counts_on_after_a_resume(two_ranks):
    dense = 4 * result("radius_dp")["parameters"]
    assert result("dense_radius")["bytes_sent"] == 6 * dense
    # Step 1 comes before Radius, and steps 2 and 6 are its dense ones.
    sent = result("radius_dp")["bytes_sent"]
    assert (sent - 3 * dense) / (3 * dense) == pytest.approx(0.4, abs=0.005)
    assert result("radius_dp_resumed")["bytes_sent"] == sent


def test_radius_at_density_1_follows_one_process_that_clips(two_ranks, monkeypatch):
    gradients = train.Training._gradients

    def clipped(self, sequences):
        loss = gradients(self, sequences)
        assert torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0) > 1 or self.step
        return loss

    monkeypatch.setattr(train.Training, "_gradients", clipped)
    assert_follows("dense_radius", run_alone("clipped", f"{ADAMW} --accumulate 2"))


def test_radius_keeps_its_residuals_on_three_ranks_and_in_one_process(three_ranks):
    assert_follows("radius_to_three", "radius_dp")
    assert_follows(run_alone("radius_to_one", "--resume radius_dp_stopped"), "radius_dp")


@pytest.mark.parametrize(
    ("steps", "schedule"), [(600, (120, 50)), (10, (2, 2)), (100_000, (20_000, 200))]
)
def test_radius_has_a_schedule_that_suits_the_run(steps, schedule):
    settings = Settings("adamw", steps=steps, radius=0.4).completed_from(OPTIMIZERS["adamw"])
    assert (settings.radius_start, settings.radius_interval) == schedule


def test_ctrl_c_to_torchrun_saves_and_says_once_how_to_go_on():
    flags = f"{QUICK} --steps 400 --fsdp 2 --out by_hand"
    process = torchrun(2, "-m", "slimstep", "train", *flags.split())
    for line in process.stderr:
        if line.startswith("step 40/"):
            process.send_signal(signal.SIGINT)
            break
    out, _ = finish(process)
    resume = "torchrun --nproc-per-node 2 -m slimstep train --resume by_hand/checkpoint.pt --fsdp 2"
    step = saved("by_hand")["step"]
    assert out == f"Stopped after step {step} of 400, and saved. To go on:\n  {resume}\n"


def test_torchrun_shows_a_refusal_once():
    process = torchrun(2, "-m", "slimstep", "train", "--batch", "3")
    _, err = finish(process)
    assert process.returncode != 0
    assert err.count("--batch 3 does not divide") == 1, err
