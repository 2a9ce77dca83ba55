"""`slimstep train` on a pretrained model."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from cli_fixtures import QUICK, SAVERS
from slimstep.cli import main
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.train import main as train

transformers = pytest.importorskip("transformers")
pytest.importorskip("rich")
pytestmark = pytest.mark.usefixtures("scratch_folder")


TUNE = [*QUICK, "--model", "source", "--lr", "0.01"]


def save_source(model_type="gpt2", **values):
    """A tiny model in `source`, with a token for each character. GPT-2 has dropout."""
    from tokenizers import Tokenizer, models

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    values = {"vocab_size": 16, "max_position_embeddings": 32, **sizes, **values}
    config = transformers.AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=0, **values)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("source")
    vocabulary = {token: index for index, token in enumerate(["<end>", "<unk>", *" 0123456789"])}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>")),
        eos_token="<end>",
        unk_token="<unk>",
    ).save_pretrained("source")


@pytest.fixture
def source(scratch_folder, capsys):
    save_source()
    capsys.readouterr()


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def edit_json(file, **values):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | values))


def opened(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def test_fine_tuning_starts_from_the_models_weights_and_tokens(run, source):
    text = Path("text.txt").read_text()[:17]
    Path("valid.txt").write_text(text)
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained("source").encode(text)])
    expected = opened("source")(tokens, labels=tokens).loss.item()
    result = run(*TUNE, "--valid-text", "valid.txt", "--lr", "0", "--seed", "9")
    assert result["validation_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fine_tuning_has_a_gentler_default_rate(run, source, optimizer):
    result = run(*QUICK, "--model", "source", "--optimizer", optimizer)
    assert 0 < result["lr"] <= OPTIMIZERS[optimizer].lr / 10


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("gpt2", []),
        ("gpt2", ["--int8-weights"]),
        ("gpt2", ["--dtype", "bf16"]),
        ("gpt2", ["--int8-weights", "--dtype", "bf16", *SAVERS]),
        ("llama", ["--int8-weights"]),
    ],
    ids=str,
)
def test_out_holds_the_fine_tuned_model_and_a_resumed_run_the_same(
    run, during_step, model_type, flags
):
    save_source(model_type, intermediate_size=64)
    before = contents("source")
    assert run(*TUNE, *flags, "--out", "unbroken")["saved_model"] == "unbroken"
    assert contents("source") == before
    assert set(contents("unbroken")) == {"checkpoint.pt", *before}

    model, original = opened("unbroken"), opened("source").state_dict()
    trained = torch.load("unbroken/checkpoint.pt")["model"]
    assert model.config.use_cache
    for name, weight in model.state_dict().items():
        assert type(weight) is torch.Tensor and weight.equal(trained[name])
        assert (weight.float() - original[name]).abs().max() > 1e-3, name
    assert transformers.AutoTokenizer.from_pretrained("unbroken").encode("1 2") == [4, 2, 5]

    during_step(3, lambda: signal.raise_signal(signal.SIGINT))
    assert run(*TUNE, *flags, "--out", "broken", status=130)["saved_model"] is None
    run("--resume", "broken")
    assert contents("broken")["model.safetensors"] == contents("unbroken")["model.safetensors"]


def test_dropout_is_on_and_differs_from_step_to_step(run, source):
    Path("text.txt").write_text("1" * 99)
    run(*TUNE, "--lr", "0", "--out", "run")
    assert len(torch.load("run/checkpoint.pt")["losses"].unique()) == 6


def test_sampling_settings_that_transformers_will_not_save_are_kept(run, source):
    edit_json("source/generation_config.json", temperature=0.5, do_sample=False)
    run(*TUNE, "--out", "run")
    assert opened("run").generation_config.temperature == 0.5


def test_a_failure_while_writing_leaves_the_earlier_model(run, source, monkeypatch, capsys):
    run(*TUNE, "--out", "run")
    before = contents("run")

    def save_half(tensors, file, **options):
        Path(file).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(transformers.modeling_utils, "safe_save_file", save_half)
        assert main(["train", "--resume", "run", "--steps", "7"]) == 1
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    assert contents("run") | {"checkpoint.pt": b""} == before | {"checkpoint.pt": b""}
    assert run("--resume", "run")["steps_done"] == 7
    assert contents("run")["model.safetensors"] != before["model.safetensors"]


def test_the_folder_is_no_model_until_its_last_file_is_in(run, source, monkeypatch):
    run(*TUNE, "--out", "run")
    Path("run/model.partial/files").mkdir(parents=True)
    Path("run/model.partial/files/left by a kill").touch()
    seen, move = [], Path.replace

    def watched_move(path, target):
        moved = move(path, target)
        seen.append(Path("run/config.json").exists())
        return moved

    monkeypatch.setattr(Path, "replace", watched_move)
    run("--resume", "run", "--steps", "7")
    assert seen == [True] + [False] * (len(os.listdir("source")) - 1) + [True]


def test_no_other_model_is_overwritten(run, refusal, source):
    Path("link").symlink_to("source")
    shutil.copytree("source", "other")
    assert "the folder of --model" in refusal(*TUNE, "--out", "link")
    assert "would replace other/config.json" in refusal(*TUNE, "--out", "other")
    run(*TUNE, "--out", "run")
    assert "the folder of --model" in refusal("--resume", "run", "--model", "run")
    assert "would replace other/config.json" in refusal("--resume", "run", "--out", "other")
    assert contents("source") == contents("other")


def test_a_run_resumes_from_elsewhere_and_after_its_model_has_moved(
    run, refusal, source, monkeypatch
):
    run(*TUNE, "--out", "run")
    monkeypatch.chdir("run")
    run("--resume", ".", "--steps", "7")
    Path("../source").rename("../moved")
    assert "source is gone" in refusal("--resume", ".")
    assert "--model small (the checkpoint has" in refusal("--resume", ".", "--model", "small")
    assert run("--resume", ".", "--model", "../moved", "--steps", "8")["steps_done"] == 8


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert", "is_decoder": False}, "causal language models only"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "causal language models only"),
        ({"use_bidirectional_attention": True}, "sees later tokens"),
        ({"model_type": "xlnet", "summary_activation": "tanh"}, "sees later tokens"),
        ({"model_type": "bert-generation"}, "sees later tokens"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ({"n_positions": 8}, "--seq-len 16 is more than source takes: 8"),
        ({"n_layer": 3}, "such as transformer.h.2."),
        ({"n_positions": 64}, "such as transformer.wpe"),
        ({"vocab_size": 8}, "the tokenizer does not fit"),
    ],
    ids=str,
)
def test_a_model_that_cannot_be_fine_tuned_is_named(refusal, source, config, cause):
    edit_json("source/config.json", **config)
    assert cause in refusal(*TUNE)


def test_a_folder_that_lacks_a_part_is_named(refusal, source):
    Path("source/model.safetensors").write_bytes(contents("source")["model.safetensors"][:9999])
    assert "cannot load the weights of source" in refusal(*TUNE)
    for file in Path("source").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal(*TUNE)


def test_a_script_that_the_tokenizer_lacks_gets_a_warning(source, capsys):
    Path("text.txt").write_text("1 語語" * 50, encoding="utf-8")
    assert main(["train", *TUNE]) == 0
    assert "50% of text.txt is <unk>" in capsys.readouterr().err


def test_a_pretrained_model_that_cannot_fit_is_refused_unloaded(refusal, source, monkeypatch):
    edit_json("source/config.json", n_embd=4096, n_head=32, n_layer=8, dtype="bfloat16")
    Path("source/model.safetensors").unlink()
    monkeypatch.setattr(train, "free_bytes", lambda device: 5 * 10**9)
    # In fp32, int8 weights would fit too, but their 6.4 GB of floats must be loaded first.
    assert "would fit with --dtype bf16 --step-in-backward (" in refusal(*TUNE)


def test_stored_weights_that_the_model_lacks_get_a_warning(source, capsys):
    edit_json("source/config.json", n_layer=1)
    assert main(["train", *TUNE]) == 0
    assert "are neither trained nor saved" in capsys.readouterr().err
