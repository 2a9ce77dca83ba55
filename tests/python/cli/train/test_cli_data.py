"""The text, batches, schedule and model sizes behind `slimstep train`."""

import copy
import gzip
import json
import tracemalloc

import pytest
import torch

import slimstep
from slimstep.cli.common import cpu_linear
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.models import MODELS, build_model
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.text import load_corpus
from slimstep.cli.train.tokens import Tokenized
from slimstep.cli.train.training import Training, lr_factor


def corpus_of(tmp_path, contents, seq_len=8, name="text.txt", **options):
    path = tmp_path / name
    path.write_bytes(contents)
    return load_corpus(str(path), None, seq_len, **options)


def tokens_of(corpus):
    return corpus.train.tolist() + corpus.valid.tolist()


def json_lines(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: it}, ensure_ascii=False) + "\n" for it in texts)


def tokenizer_of(text, template="$A"):
    """Byte-level, as GPT-2's, with merges learnt from `text`."""
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        bos_token="<s>",
        eos_token="</s>",
    )


def batch_of(corpus, seed, step, rows, seq_len):
    return next(corpus.training_batches(seed, step, range(rows), rows, seq_len))


def test_the_held_out_end_is_never_trained_on(tmp_path):
    corpus = corpus_of(tmp_path, b"a" * 90 + b"b" * 10)
    assert corpus.train.dtype == torch.uint8
    assert batch_of(corpus, 0, 0, 1000, 8).unique().tolist() == [ord("a")]
    assert torch.cat(list(corpus.validation_batches(4, 8, 64))).unique().tolist() == [ord("b")]


def test_the_shortest_text_gives_one_window_of_each_kind(tmp_path):
    corpus = corpus_of(tmp_path, b"abcdef", seq_len=2)
    assert batch_of(corpus, 0, 0, 2, 2).tolist() == [list(b"abc")] * 2
    assert [batch.tolist() for batch in corpus.validation_batches(2, 2, 64)] == [[list(b"def")]]


def test_runs_of_any_batch_size_validate_on_the_same_text(tmp_path):
    pytest.importorskip("transformers")
    corpus = corpus_of(tmp_path, " ".join(str(n**2) for n in range(5000)).encode(), seq_len=2)

    def untrained_loss(batch):
        settings = Settings("adamw", batch=batch, seq_len=2)
        return Training(
            settings, OPTIMIZERS["adamw"], corpus, torch.device("cpu")
        ).validation_loss()

    assert untrained_loss(7) == pytest.approx(untrained_loss(64), abs=1e-5)


def test_a_batch_depends_on_seed_and_step_alone(tmp_path):
    corpus = corpus_of(tmp_path, bytes(range(32, 127)))
    batch = batch_of(corpus, 1, 2, 8, 8)
    assert not torch.equal(batch, batch_of(corpus, 1, 3, 8, 8))
    assert not torch.equal(batch, batch_of(corpus, 2, 2, 8, 8))
    assert torch.equal(batch[2:], torch.cat([*corpus.training_batches(1, 2, range(2, 8), 3, 8)]))
    assert torch.equal(batch[1::2], next(corpus.training_batches(1, 2, range(1, 8, 2), 4, 8)))


# U+2028 and U+0085 end a line for `str.splitlines`, and must not here.
TEXTS = ["naïve café\n\nПривет", "日本語\u2028😀\x85", "مرحبا"] * 3


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "utf-16-le")]
    + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")],
)
def test_a_file_gives_the_same_tokens_however_it_was_saved(tmp_path, mark, encoding, newline):
    clean = "".join(text + "\n\n" for text in TEXTS)
    records = "\n" + json_lines(TEXTS[:4]) + " \n\n" + json_lines(["", *TEXTS[4:]]).rstrip()
    for name, text in (("text.txt", clean), ("TEXT.JSONL", records)):
        saved = (mark + text.replace("\n", newline)).encode(encoding)
        assert bytes(tokens_of(corpus_of(tmp_path, saved, name=name))) == clean.encode()


def test_a_field_makes_any_file_json_lines_and_joined_files_keep_their_marks(tmp_path):
    saved = json_lines(["some words"], "body").encode("utf-8-sig") * 2
    assert bytes(tokens_of(corpus_of(tmp_path, saved, field="body"))) == b"some words\n\n" * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut of', "is not JSON (Unterminated string starting at column 10)"),
        ('[{"text": "a"}]', "is not a JSON object"),
        ('{"body": "a"}', 'only ["body"]: choose one with --field'),
        ('{"text": null}', "has null as its 'text'"),
        (r'{"text": "\ud83d"}', "half of a character"),
        pytest.param("[" * 100_000, "cannot be read", id="deep"),
    ],
)
def test_a_bad_json_line_is_named_by_its_number(tmp_path, line, cause):
    saved = json_lines(["long " * 9999, "short"]) + "\r\n" + line + "\n" + json_lines(["more"])
    with pytest.raises(CommandError, match="a.jsonl line 4 ") as caught:
        corpus_of(tmp_path, saved.encode(), name="a.jsonl")
    assert cause in str(caught.value)


@pytest.mark.parametrize("vocabulary", [1000, 100_000])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(tmp_path, vocabulary):
    text = "".join(f"some  word{n % 7} и ещё" + " \n"[n % 2] * (n % 4) for n in range(12_000))
    tokenizer = tokenizer_of(text[:999])
    corpus = corpus_of(tmp_path, text.encode(), encoder=Tokenized(tokenizer, vocabulary))
    assert tokens_of(corpus) == tokenizer.encode(text)
    assert corpus.train.itemsize == (2 if vocabulary == 1000 else 4)


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
def test_records_end_and_windows_start_as_the_tokenizer_has_it(tmp_path, template):
    tokenizer = tokenizer_of("", template)
    saved = json_lines(["abc"] * 9).encode()
    corpus = corpus_of(tmp_path, saved, name="a.jsonl", encoder=Tokenized(tokenizer, 999))
    assert tokens_of(corpus) == tokenizer.convert_tokens_to_ids([*"abc", "</s>"]) * 9
    starts = batch_of(corpus, 0, 0, 20, 8) == tokenizer.bos_token_id
    assert starts.sum(0).tolist() == [20 * ("<s>" in template)] + [0] * 8


@pytest.mark.parametrize("kind", ["one line", "json lines", "tokenizer"])
def test_a_large_file_needs_no_more_memory_than_its_tokens(tmp_path, kind):
    part = "😀 and some words " * 500
    path = tmp_path / ("a.jsonl" if kind == "json lines" else "a.txt")
    encoder = Tokenized(tokenizer_of(part), 999) if kind == "tokenizer" else None

    def excess(parts):
        path.write_text(json_lines([part] * parts) if "json" in kind else part * parts, "utf-16")
        tracemalloc.start()
        corpus = load_corpus(str(path), None, 8, encoder=encoder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # An array reserves a sixteenth more than it holds, in pages that it has not touched.
        return peak - (corpus.train.nbytes + corpus.valid.nbytes) * 17 / 16

    assert excess(200) < excess(40) + 200_000


def test_the_rate_warms_up_for_a_tenth_then_falls_to_a_tenth():
    factors = [lr_factor(step, 600) for step in (0, 59, 329, 599)]
    assert factors == pytest.approx([1 / 60, 1, 0.55, 0.1])
    assert lr_factor(0, 1) == 1


def test_the_7b_preset_has_the_published_size_and_the_timed_shapes():
    pytest.importorskip("transformers")
    size = MODELS["llama-7b"]
    model = build_model(size, 64, torch.bfloat16, torch.device("meta"))
    assert sum(weight.numel() for weight in model.parameters()) == 6_738_415_616
    layer = model.model.layers[0]
    assert [weight.shape for weight in layer.parameters() if weight.dim() == 2] == (
        size.layer_matrices()
    )


@pytest.mark.parametrize("int8", [False, True])
def test_a_tiled_conv1d_has_the_output_and_gradients_of_the_plain_one(monkeypatch, int8):
    layers = pytest.importorskip("transformers.pytorch_utils")
    monkeypatch.setattr(cpu_linear, "has_native_cpu_products", lambda dtype: False)
    plain = torch.nn.Sequential(layers.Conv1D(600, 8), layers.Conv1D(8, 600))
    torch.nn.init.normal_(plain[0].bias)
    tiled = copy.deepcopy(slimstep.quantize_weights(plain) if int8 else plain)
    cpu_linear.speed_up(tiled, torch.bfloat16, torch.device("cpu"))
    assert "forward" in vars(tiled[0])

    def results(model, inputs):
        output = model(inputs)
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    inputs = torch.randn(2, 3, 8)
    torch.testing.assert_close(results(tiled, inputs), results(plain, inputs))


def test_json_lines_under_another_name_get_a_warning(tmp_path, capsys):
    corpus_of(tmp_path, json_lines(["some text"] * 9).encode(), name="posts.jsonl.txt")
    assert capsys.readouterr().err.count("give --field") == 1


@pytest.mark.parametrize(
    ("contents", "message"),
    [(gzip.compress(b"{}"), "compressed with gzip"), (b'[\n  {"text": "a"}\n]', "starts an array")],
    ids=["gzip", "array"],
)
def test_near_misses_of_json_lines_are_named(tmp_path, contents, message):
    with pytest.raises(CommandError, match=message):
        corpus_of(tmp_path, contents, name="posts.json")
