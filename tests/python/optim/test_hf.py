"""`slimstep.hf` under a real `Trainer`."""

import pytest
import torch

import slimstep
from helpers import assert_identical, change_error, make_model, tiny_llama

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

TOKENS = torch.randint(64, (14, 12), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture
def arguments(tmp_path):
    def arguments(optim, **changes):
        # Seven batches an epoch, so each epoch ends on a short window.
        settings = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 3,
            "max_steps": 8,
            "warmup_steps": 3,
            "learning_rate": 1e-2,
            "weight_decay": 0.1,
            "save_steps": 4,
            "logging_steps": 1,
            "use_cpu": True,
            "disable_tqdm": True,
        }
        if "adamw_torch" not in optim and optim != "adamw_8bit":
            settings["optim_args"] = "rank=4, update_proj_gap=3"
        return transformers.TrainingArguments(tmp_path, optim=optim, **settings | changes)

    return arguments


def trainer_for(args, factory=False, ours=True):
    torch.manual_seed(0)
    model = tiny_llama().to(args.device)
    how = {}
    if factory:
        how["optimizer_cls_and_kwargs"] = slimstep.hf.optimizer_cls_and_kwargs(args)
    elif ours:
        how["optimizers"] = (slimstep.hf.create_optimizer(model, args), None)
    return transformers.Trainer(model, args, train_dataset=ROWS, **how)


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and f"{trainer.args.output_dir}/{checkpoint}")
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters()]).cpu()


def start():
    torch.manual_seed(0)
    return torch.cat([p.detach().flatten() for p in tiny_llama().parameters()])


@pytest.mark.parametrize("factory", [False, True], ids=["optimizers", "factory"])
@pytest.mark.parametrize(
    "optim",
    ["apollo_adamw", "galore_adamw_8bit", "apollo_adamw_layerwise", "galore_adafactor_layerwise"],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, arguments, optim, factory):
    changes = {"optim_args": "rank=4, update_proj_gap=3, min_8bit_size=0"}
    changes["use_cpu"] = device.type == "cpu"
    unbroken = trained(trainer_for(arguments(optim, **changes), factory))
    resumed = trained(trainer_for(arguments(optim, **changes), factory), "checkpoint-4")
    assert_identical(resumed, unbroken)
    assert not unbroken.equal(start())


@pytest.mark.parametrize("optim", ["apollo_adamw", "galore_adamw"])
def test_a_layerwise_form_takes_the_same_steps_and_logs_the_same_rates(arguments, optim):
    plain, layerwise = (
        trainer_for(arguments(name, max_grad_norm=0.0)) for name in (optim, optim + "_layerwise")
    )
    assert change_error(trained(layerwise), trained(plain), start()) < 1e-3
    rates = [
        [row.get("learning_rate") for row in it.state.log_history] for it in (plain, layerwise)
    ]
    assert rates[0] == rates[1] and 1e-2 in rates[0]
    norms = [
        [row.get("grad_norm") for row in it.state.log_history[:-1]] for it in (plain, layerwise)
    ]
    # GaLore's sums know the norm only roughly outside their subspace. Step 3 is a short window.
    assert norms[1] == pytest.approx(norms[0], rel=0.2 if "galore" in optim else 1e-3)
    assert norms[1][-1] == pytest.approx(layerwise.optimizer.optimizer.grad_norm, rel=1e-5)


@pytest.mark.parametrize("bits", [32, 8])
def test_a_paged_name_runs_unpaged_and_says_so(arguments, bits):
    with pytest.warns(UserWarning, match="unpaged"):
        args = arguments(f"paged_adamw_{bits}bit", optim_args="")
        optimizer = slimstep.hf.create_optimizer(tiny_llama().bfloat16(), args)
    assert optimizer.param_groups[0]["state_bits"] == bits


def test_a_layerwise_form_follows_accelerates_own_accumulation_setting(arguments):
    config = {"gradient_accumulation_kwargs": {"num_steps": 3}}
    changes = {"gradient_accumulation_steps": 1, "accelerator_config": config, "max_steps": 2}
    trainer = trainer_for(arguments("apollo_adamw_layerwise", **changes))
    trainer.train()
    assert {state["step"] for state in trainer.optimizer.state.values()} == {2}


def test_optim_args_take_pairs(arguments):
    args = arguments("apollo_adamw", optim_args="betas=(0.8, 0.95), rank=2")
    group = slimstep.hf.create_optimizer(tiny_llama(), args).param_groups[0]
    assert (group["betas"], group["rank"]) == ((0.8, 0.95), 2)


def test_adamw_takes_over_a_run_of_torchs(arguments):
    theirs = trained(trainer_for(arguments("adamw_torch"), ours=False))
    ours = trained(trainer_for(arguments("adamw_torch")), "checkpoint-4")
    assert change_error(ours, theirs, start()) < 1e-3


def test_the_arguments_reach_the_groups(arguments):
    args = arguments(
        "galore_adamw",
        optim_args="scale=2, proj_type=left,lazy_renewal=true",
        optim_target_modules=["mlp"],
        adam_beta2=0.95,
    )
    matrices, rest, vectors = slimstep.hf.create_optimizer(tiny_llama(), args).param_groups
    expected = {"rank": 128, "update_proj_gap": 200, "scale": 2, "proj_type": "left"}
    expected |= {"lazy_renewal": True, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    assert {key: matrices[key] for key in expected} == expected
    assert (len(matrices["params"]), rest["rank"], vectors["weight_decay"]) == (6, None, 0)
    eight_bit = slimstep.hf.create_optimizer(tiny_llama(), arguments("adamw_8bit"))
    assert [group["state_bits"] for group in eight_bit.param_groups] == [8, 16, 8]


@pytest.mark.parametrize(("targets", "count"), [("all-linear", 14), (r".*\.0\..*q_proj", 1)])
def test_one_string_is_a_whole_name_or_all_linear(arguments, targets, count):
    args = arguments("apollo_adamw", optim_target_modules=targets)
    assert len(slimstep.hf.create_optimizer(tiny_llama(), args).param_groups[0]["params"]) == count


@pytest.mark.parametrize(
    ("optim", "changes", "message"),
    [
        ("sgd", {}, "no optim='sgd'.*apollo_adamw"),
        ("apollo_adamw", {"optim_target_modules": ["c_attn"]}, "c_attn.*self_attn.q_proj"),
        ("apollo_adamw", {"optim_target_modules": "q_proj"}, "matches none"),
        ("apollo_adamw", {"optim_args": "rank 4"}, "rank 4"),
        ("apollo_adamw", {"optim_args": "rnak=4"}, "rnak"),
        ("apollo_adamw_layerwise", {"fp16": True}, "fp16.*bf16"),
        ("apollo_adamw_layerwise", {"mixed_precision": "fp16"}, "fp16.*bf16"),
        ("apollo_adamw_layerwise", {"auto_find_batch_size": True}, "auto_find_batch_size"),
        ("galore_adamw_layerwise", {"deepspeed": "zero.json"}, "DeepSpeed"),
        (
            "galore_adamw_layerwise",
            {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": 1}},
            "reentrant",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_training(arguments, optim, changes, message):
    args = arguments(optim)
    vars(args).update(changes)
    with pytest.raises((ValueError, TypeError), match=message):
        slimstep.hf.create_optimizer(tiny_llama(), args)


def trainer_with(args, optimizer, prepare=lambda model: model, **keywords):
    torch.manual_seed(0)
    ours = slimstep.hf.optimizer_cls_and_kwargs(args, optimizer, **keywords)
    model = prepare(tiny_llama())
    return transformers.Trainer(model, args, train_dataset=ROWS, optimizer_cls_and_kwargs=ours)


@pytest.mark.parametrize("name", [it for it in slimstep.__all__ if "Adam" in it or it == "Slim"])
def test_any_class_takes_the_place_of_optim(arguments, name):
    cls = getattr(slimstep, name)
    made = slimstep.hf.create_optimizer(tiny_llama(), arguments("adamw_torch"), cls, lr=0.5)
    assert type(made) is cls
    assert (made.param_groups[0]["lr"], made.param_groups[0]["weight_decay"]) == (0.5, 0.1)


def test_a_class_that_is_not_ours_is_refused(arguments):
    with pytest.raises(TypeError, match="slimstep.Slim.*SGD"):
        slimstep.hf.optimizer_cls_and_kwargs(arguments("adamw_torch"), torch.optim.SGD)


@pytest.mark.parametrize(
    ("cls", "options"),
    [(slimstep.Slim, {}), (slimstep.APOLLOMini, {}), (slimstep.GaLoreAdamW, {"rank": 4})],
)
@pytest.mark.parametrize("prepare", [lambda it: it, slimstep.quantize_weights], ids=["", "int8"])
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.*deprecated")
def test_in_backward_holds_no_gradients_learns_and_resumes(arguments, cls, options, prepare):
    def fresh():
        args = arguments("adamw_torch", gradient_checkpointing=True, bf16=True)
        return trainer_with(args, cls, prepare, in_backward=True, **options)

    trainer, held = fresh(), []
    matrix = trainer.model.model.layers[1].mlp.up_proj.weight
    trainer.model.register_forward_pre_hook(lambda *_: held.append(matrix.grad))
    unbroken = trained(trainer)
    assert held == [None] * 20
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert losses[-1] < losses[0]
    assert_identical(trained(fresh(), "checkpoint-4"), unbroken)


def test_int8_weights_are_exported_as_floats_and_stay_int8(arguments, tmp_path):
    trainer = trainer_with(arguments("adamw_torch"), slimstep.Slim, slimstep.quantize_weights)
    final = trained(trainer)
    trainer.save_model(tmp_path / "out")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_identical(torch.cat([p.detach().flatten() for p in opened.parameters()]), final)
    assert trainer.model.model.layers[0].mlp.up_proj.weight.codes.dtype.itemsize == 1


def test_an_int8_mixture_of_experts_resumes_with_its_router(arguments):
    def mixture(llama):
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
        shared = {name: getattr(llama.config, name) for name in sizes}
        config = transformers.MixtralConfig(**shared, num_hidden_layers=1, num_key_value_heads=4)
        return slimstep.quantize_weights(transformers.MixtralForCausalLM(config))

    first, again = (trainer_with(arguments("adamw_torch"), slimstep.Slim, mixture) for _ in "12")
    unbroken = trained(first)
    assert_identical(trained(again, "checkpoint-4"), unbroken)


def test_training_starts_again_after_an_interrupt_inside_a_window(arguments):
    trainer = trainer_with(arguments("adamw_torch"), slimstep.Slim, in_backward=True)
    passes = []

    def interrupt(*_):
        passes.append(None)
        if len(passes) == 6:
            raise KeyboardInterrupt

    trainer.model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.train().global_step == 8


@pytest.mark.parametrize("whole_layers", [None, ["down_proj"]])
def test_lora_over_int8_weights_saves_resumes_and_merges(arguments, whole_layers):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        config = peft.LoraConfig(
            r=4, target_modules=["q_proj", "up_proj"], modules_to_save=whole_layers
        )
        return peft.get_peft_model(slimstep.quantize_weights(model), config)

    trainer, other = (trainer_with(arguments("adamw_8bit"), None, with_lora) for _ in range(2))
    unbroken = trained(trainer)
    assert_identical(trained(other, "checkpoint-4"), unbroken)
    adapted = trainer.model(TOKENS).logits
    with trainer.model.disable_adapter():
        base = trainer.model(TOKENS).logits
    assert change_error(trainer.model.merge_and_unload()(TOKENS).logits, adapted, base) < 0.1


def test_int8_weights_of_a_plain_module_are_refused_while_trainer_would_save_them(arguments):
    model = slimstep.quantize_weights(make_model())
    with pytest.raises(ValueError, match="save_strategy"):
        slimstep.hf.create_optimizer(model, arguments("apollo_adamw"))
    slimstep.hf.create_optimizer(model, arguments("apollo_adamw", save_strategy="no"))
