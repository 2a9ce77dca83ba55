"""Keywords and group keys that are not our options: other packages', and slips of the finger."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

# Arguments of the published constructors that mean nothing here.
_IGNORED = {"no_deprecation_warning", "foreach", "fused"}

# Ones that ask for something that we lack, unless they have this value.
_ONLY_VALUE: dict[str, object] = {
    "amsgrad": False,
    "maximize": False,
    "capturable": False,
    "differentiable": False,
    "percentile_clipping": 100,
    "block_wise": True,
    "args": None,
}

# Q-GaLore's group keys that we have one value of.
_Q_GALORE = {"quant_group_size": 256, "cos_threshold": 0.4, "gamma_proj": 2, "queue_size": 5}

_BITSANDBYTES = {"optim_bits", "is_paged"}

#: `translate` replaces these by our own options.
TRANSLATED = {*_BITSANDBYTES, "quant", "quant_n_bit", *_Q_GALORE}

_OTHERS_KEYS = {"params", "param_names", "name", "dim", "initial_lr", *_IGNORED, *_ONLY_VALUE}


def own_keywords(
    owner: str, keywords: Mapping[str, Any], options: Collection[str]
) -> dict[str, Any]:
    """The keywords that are options. Raises for one that cannot be ignored."""
    refuse_unsupported(keywords)
    translate(keywords := dict(keywords), options, is_complete=False)
    for key, value in keywords.items():
        if key not in options and key not in _IGNORED and key not in _ONLY_VALUE:
            raise TypeError(
                f"{owner} got the unknown keyword {key}={value!r}; it takes {', '.join(options)}"
            )
    return {key: value for key, value in keywords.items() if key in options}


def translate(group: dict[str, Any], options: Collection[str], is_complete: bool) -> None:
    """`is_complete` says that the group has all options, and not only those that were given."""
    known = TRANSLATED if "basis_bits" in options else _BITSANDBYTES
    if known.isdisjoint(group):
        return
    ours = {}
    if (bits := group.get("optim_bits")) is not None:
        if bits not in (32, 16, 8):
            raise ValueError(f"optim_bits must be 32, 16 or 8, but it is {bits!r}")
        ours["state_bits"] = int(bits)
    if "basis_bits" in options:
        ours |= _from_q_galore(group)
    for option, value in ours.items():
        if not is_complete and group.get(option, value) not in (None, value):
            theirs = {key: group[key] for key in known & group.keys()}
            raise ValueError(f"{option}={group[option]!r} contradicts {theirs}; give only one")
    if group.get("is_paged"):
        warn_of_no_paging("is_paged=True")
    for key in known:
        group.pop(key, None)
    group.update(ours)


def _from_q_galore(group: Mapping[str, Any]) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    given = _Q_GALORE.keys() & group.keys()
    if not group.get("quant", True):
        ours["basis_bits"] = None
        given -= {"quant_group_size"}
    elif group.keys() & {"quant", "quant_n_bit"}:
        ours["basis_bits"] = bits = group.get("quant_n_bit", 4)
        if bits not in (32, 16, 4):
            raise ValueError(f"quant_n_bit={bits!r} is not supported; it can be 32, 16 or 4")
    if given - {"quant_group_size"}:
        ours["lazy_renewal"] = group.get("gamma_proj") != 1
        if not ours["lazy_renewal"]:
            given &= {"quant_group_size"}
    for key in given:
        if group[key] != _Q_GALORE[key]:
            raise ValueError(f"{key}={group[key]!r} is not supported; it can be {_Q_GALORE[key]}")
    return ours


def warn_of_no_paging(asked_for: str) -> None:
    # From this line, so that Python shows it once however many groups ask.
    warnings.warn(
        f"{asked_for} runs unpaged: slimstep keeps the state on the parameters' device",
        stacklevel=1,
    )


def refuse_unsupported(group: Mapping[str, Any]) -> None:
    for key in _ONLY_VALUE.keys() & group.keys():
        if group[key] != _ONLY_VALUE[key]:
            raise ValueError(
                f"{key}={group[key]!r} is not supported; it can only be {_ONLY_VALUE[key]!r}"
            )
    if group.get("decoupled_weight_decay") is False and group.get("weight_decay"):
        raise ValueError(
            "decoupled_weight_decay=False is another method: Adam with L2 decay, and not AdamW"
        )


def refuse_other_method(saved_group: Mapping[str, Any]) -> None:
    """Some of torch's optimizers have no state, or name it as AdamW does; their groups differ."""
    if "maximize" in saved_group and not saved_group.keys() & {"amsgrad", "state_bits"}:
        raise ValueError("the checkpoint is of another method: of torch's, only AdamW's can load")


def warn_about_strays(
    group: Mapping[str, Any], options: Collection[str], already_seen: set[str]
) -> None:
    """Warns once about each key that looks meant for this optimizer, and does nothing."""
    for key in group.keys() - already_seen:
        if key == "rank" and key not in options:
            if group[key] is None:
                continue
            _warn("the group key 'rank' does nothing, since this optimizer does not project")
        elif isinstance(key, str) and key not in options and key not in _OTHERS_KEYS:
            for option in options:
                if _is_one_typo_away(key.lower(), option):
                    _warn(f"the group key {key!r} does nothing; did you mean {option!r}?")
        already_seen.add(key)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _is_one_typo_away(a: str, b: str) -> bool:
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    swapped = a[1:2] + a[:1] + a[2:]
    return a[1:] in (b, b[1:]) or b[1:] == a or swapped == b
