"""The command `slimstep plan`."""

import argparse
import re
from dataclasses import asdict, replace
from typing import Any

from slimstep.cli.common import machine
from slimstep.cli.common.command import COUNT, DENSITY, Outcome, path, whole_number
from slimstep.cli.common.configs import PRESETS, outline
from slimstep.cli.common.errors import CommandError, is_installed
from slimstep.cli.common.layout import RADIUS_OPTIMIZERS
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import SWITCHES, Settings
from slimstep.cli.plan import cluster_floor, cluster_report, lora, report, savings
from slimstep.cli.plan.cluster import Cluster, Planner
from slimstep.cli.plan.prediction import Prediction, Predictor, Setup
from slimstep.cli.plan.remedy import remedy

# Python with torch and transformers loaded, or a CUDA context.
RUNTIME_BYTES = 1_000_000_000

_NODE_SIZE = 8
_MOST_DEVICES = 2**18
_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # The counts get no argparse default: it matters which ones were really given.
    add = parser.add_argument
    add(
        "--model",
        required=True,
        type=path,
        help=f"{', '.join(PRESETS)}; a config.json or its folder; or a name on the "
        "Hugging Face Hub",
    )
    add(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="say what fits in this much on each device, such as 24GB or 80GiB",
    )
    add(
        "--optimizer",
        "--optimizers",
        nargs="+",
        choices=OPTIMIZERS,
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)} (default: all)",
    )
    add("--rank", **COUNT, help="the projection's rank (default: by optimizer and model)")
    add(
        "--batch",
        **COUNT,
        help=f"sequences in a micro-batch (default: {Settings.batch}, or one for each of "
        "--devices)",
    )
    add(
        "--accumulate",
        **COUNT,
        help=f"micro-batches in a step (default: {Settings.accumulate}, but each layout for "
        "--devices cuts --batch into as many as suit it)",
    )
    add("--seq-len", **COUNT, help=f"tokens in a sequence (default: {Settings.seq_len})")
    add(
        "--dtype",
        choices=machine.DTYPES,
        default=Settings.dtype,
        help=f"the weights' type (default: {Settings.dtype})",
    )
    for flag, meaning in SWITCHES.items():
        add(flag, action="store_true", help=meaning)
    add(
        "--ddp",
        action="store_true",
        help="for each rank of DistributedDataParallel, with its buckets",
    )
    add(
        "--devices",
        type=whole_number(1, _MOST_DEVICES),
        metavar="N",
        help="list the best layouts of train's --dp, --fsdp, --tp and --pp for this many devices",
    )
    add(
        "--node-size",
        **COUNT,
        help=f"devices in a node, which --tp stays within (default: {_NODE_SIZE})",
    )
    add(
        "--radius",
        **DENSITY,
        help=f"with --devices, as in train ({DENSITY['const']} if no number is given)",
    )


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]+)", text.lower())
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if size == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GB, 80GiB or 900MB")
    return size


def run(args: argparse.Namespace) -> Outcome:
    if not is_installed("transformers"):
        raise CommandError("planning needs transformers: pip install transformers")
    _require_combinable(args)
    may_recut = args.accumulate is None
    args.batch = args.batch or args.devices or Settings.batch
    args.accumulate = args.accumulate or Settings.accumulate
    args.seq_len = args.seq_len or Settings.seq_len
    args.optimizer = args.optimizer or (RADIUS_OPTIMIZERS if args.radius else OPTIMIZERS)
    model = outline(args.model, args.seq_len, machine.DTYPES[args.dtype])
    if args.checkpoint_activations and not model.supports_gradient_checkpointing:
        raise CommandError(f"{type(model).__name__} does not support --checkpoint-activations")
    setups = _setups(args, model)
    outcome = (
        _on_cluster(args, model, setups, may_recut)
        if args.devices
        else _on_one_device(args, model, setups)
    )
    if outcome.result["parameters"] < cluster_floor.LARGE_MODEL:
        return Outcome(outcome.result | {"fewest_devices": None}, outcome.summary)
    floor = cluster_floor.floor(model, setups, args.memory)
    summary = f"{outcome.summary}\n\n{cluster_floor.describe(floor, args.dtype)}"
    return Outcome(outcome.result | {"fewest_devices": floor}, summary)


def _require_combinable(args: argparse.Namespace) -> None:
    if args.ddp and args.step_in_backward:
        raise CommandError(
            "--step-in-backward cannot work with --ddp, which averages the gradients only "
            "as backward ends"
        )
    if not args.devices and (args.node_size or args.radius):
        raise CommandError(f"{'--radius' if args.radius else '--node-size'} needs --devices")
    if args.devices and args.ddp:
        raise CommandError("leave --ddp out: with --devices, it is the layout that has only dp")
    if args.devices and args.int8_weights:
        raise CommandError("--int8-weights works in one process only, and not with --devices")
    if args.devices and args.step_in_backward:
        raise CommandError("--step-in-backward is predicted for one device, and not with --devices")
    if args.no_hold_gradients and not args.step_in_backward:
        raise CommandError("--no-hold-gradients needs --step-in-backward")
    others = [name for name in args.optimizer or () if name not in RADIUS_OPTIMIZERS]
    if args.radius and others:
        raise CommandError(f"--radius works with {' or '.join(RADIUS_OPTIMIZERS)}, not {others[0]}")


def _on_cluster(
    args: argparse.Namespace, model: Any, setups: list[Setup], may_recut: bool
) -> Outcome:
    shared = ("model", "dtype", "seq_len", "checkpoint_activations", "radius")
    given = {key: getattr(args, key) for key in shared}
    cluster = Cluster(args.devices, args.node_size or _NODE_SIZE)
    settings = Settings(batch=args.batch, accumulate=args.accumulate, **given)
    planner = Planner(model, settings, cluster, may_recut)
    memory = args.memory and args.memory - RUNTIME_BYTES
    entries = [
        cluster_report.entry(setup, *planner.ranking(setup, memory), len(setups))
        for setup in setups
    ]
    result = {
        **given,
        **asdict(cluster),
        "sequences": args.batch * args.accumulate,
        "parameters": sum(param.numel() for param in model.parameters()),
        "activations_traced": planner.traced,
        "memory_bytes": args.memory,
        "runtime_bytes": RUNTIME_BYTES,
        "predictions": entries,
    }
    return Outcome(result, cluster_report.describe(result))


def _on_one_device(args: argparse.Namespace, model: Any, setups: list[Setup]) -> Outcome:
    predictor = Predictor(model, args.seq_len)
    predictions = {setup: predictor.predict(setup) for setup in setups}
    result = {
        **{key: getattr(args, key) for key in ("model", "dtype", "batch", "seq_len")},
        "parameters": sum(param.numel() for param in model.parameters()),
        "activations_traced": all(prediction.traced for prediction in predictions.values()),
        "memory_bytes": args.memory,
        "runtime_bytes": RUNTIME_BYTES,
        "predictions": [_row(*entry, args) for entry in predictions.items()],
        "lora": _lora_row(model, setups[0], args),
        "fits": args.memory and _fits(predictor, setups, model, args),
        "remedy": None,
    }
    if args.memory and not result["fits"]:
        smallest = min(predictions, key=lambda setup: predictions[setup].peak(args.batch))
        result["remedy"] = _remedy(predictor, smallest, model, args)
    return Outcome(result, report.describe(result, setups[0]))


def _setups(args: argparse.Namespace, model: Any) -> list[Setup]:
    hidden = model.get_input_embeddings().weight.shape[1]
    ranks = {name: OPTIMIZERS[name].default_rank(hidden) for name in args.optimizer}
    ranks |= {name: args.rank for name in ranks if args.rank and callable(OPTIMIZERS[name].rank)}
    if args.rank and args.rank not in ranks.values():
        raise CommandError(f"--rank {args.rank} does not apply to {' or '.join(ranks)}")
    shared = {key: getattr(args, key) for key in ("accumulate", "ddp", *savings.SAVINGS)}
    return [Setup(name, rank, **shared) for name, rank in ranks.items()]


def _row(setup: Setup, prediction: Prediction, args: argparse.Namespace) -> dict[str, Any]:
    return {
        **asdict(setup),
        "weights_bytes": prediction.weights,
        "embeddings_bytes": prediction.embeddings,
        "gradients_bytes": prediction.gradients,
        "state_bytes": prediction.state,
        "activations_bytes": prediction.activations_per_sequence * args.batch,
        "logits_bytes": prediction.loss.logits(args.batch * args.seq_len),
        "scratch_bytes": prediction.scratch,
        "peak_bytes": prediction.peak(args.batch),
        "largest_batch": args.memory and prediction.largest_batch(args.memory - RUNTIME_BYTES),
    }


def _lora_row(model: Any, like: Setup, args: argparse.Namespace) -> dict[str, Any] | None:
    adapted = lora.with_adapters(model)
    if not any(param.requires_grad for param in adapted.parameters()):
        return None
    setup = replace(
        like, optimizer="adamw", rank=None, step_in_backward=False, no_hold_gradients=False
    )
    row = _row(setup, Predictor(adapted, args.seq_len).predict(setup), args)
    return row | {"optimizer": "lora", "rank": lora.RANK}


def _unavailable_savings(model: Any, args: argparse.Namespace) -> list[str]:
    without = ["step_in_backward", "int8_weights"] if args.ddp else []
    return without + ["checkpoint_activations"] * (not model.supports_gradient_checkpointing)


def _remedy(predictor: Predictor, setup: Setup, model: Any, args: argparse.Namespace) -> str:
    def predictor_in(dtype: str) -> Predictor:
        if dtype == args.dtype:
            return predictor
        return Predictor(outline(args.model, args.seq_len, machine.DTYPES[dtype]), args.seq_len)

    settings = Settings(dtype=args.dtype, batch=args.batch, seq_len=args.seq_len)
    without = _unavailable_savings(model, args)
    return remedy(setup, settings, predictor_in, args.memory - RUNTIME_BYTES, without)


def _fits(
    predictor: Predictor, setups: list[Setup], model: Any, args: argparse.Namespace
) -> list[dict[str, Any]]:
    """Each optimizer's mildest set-up that fits, the least drastic first."""
    without, memory = _unavailable_savings(model, args), args.memory - RUNTIME_BYTES
    found = [savings.mildest_fit(predictor, setup, args.batch, memory, without) for setup in setups]
    return [
        _row(setup, predictor.predict(setup), args)
        | {"flags": savings.flags(setup), "code": savings.code(setup, args.model not in PRESETS)}
        for setup in sorted(filter(None, found), key=savings.severity)
    ]
