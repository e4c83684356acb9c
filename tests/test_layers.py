"""`layers`: a row for each input, whatever a module does with its axes."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import relalign as ra
from relalign.errors import InputError
from relalign.models import MODELS

pytestmark = pytest.mark.filterwarnings("error")


class Wrapped(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_in_place_and_reused_modules_keep_each_call_and_the_input():
    linear, relu, x = nn.Linear(3, 3), nn.ReLU(inplace=True), torch.randn(5, 3)
    before, found = x.clone(), ra.layers(nn.Sequential(relu, linear, relu, linear), x)
    assert list(found) == ["0", "1", "0#2", "1#2"] and torch.equal(x, before)
    assert_close(found["1"], linear(x.relu()))
    assert_close(found["1#2"], linear(linear(x.relu()).relu()))


@pytest.mark.parametrize("T, N", [(4, 7), (6, 6), (3, 2), (1, 5)])
def test_a_time_first_rnn_whether_the_model_turns_the_input_or_the_user_has(T, N):
    lstm, x = nn.LSTM(2, 6), torch.randn(T, N, 2)
    expected = lstm(x)[0].transpose(0, 1).flatten(1)
    turning = Wrapped(lambda m, x: m.rnn(x.transpose(0, 1)), rnn=lstm)
    assert_close(ra.layers(turning, x.transpose(0, 1))["rnn"], expected)
    assert_close(ra.layers(lstm, x, axis=1)["LSTM"], expected)
    if T > 1:
        assert_close(ra.layers(lstm, x)["LSTM"], expected)


@pytest.mark.parametrize("time_first", [False, True])
def test_inputs_that_share_an_axis_with_time(time_first):
    linear, x = nn.Linear(2, 3), torch.randn(6, 6, 2)
    model = Wrapped(lambda m, x: m.f((x.transpose(0, 1) if time_first else x).reshape(-1, 2)), f=linear)
    assert_close(ra.layers(model, x)["f"], linear(x).flatten(1))


def test_convolutions_run_in_eval_mode_and_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.5), nn.Flatten())
    model[0].eval()
    found = ra.layers(model, np.random.default_rng(0).normal(size=(4, 1, 5, 5)))
    assert {z.shape for z in found.values()} == {(4, 18)} and torch.equal(found["1"], found["2"])
    assert [m.training for m in model] == [False, True, True, True] and model[1].num_batches_tracked == 0
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_is_a_leaf_and_further_arguments_follow_their_rows(batch_first):
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first).eval()
    x, mask = torch.randn(7, 5, 4), torch.arange(5) > torch.arange(7)[:, None]
    given = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": mask}
    found, out = ra.layers(block, given), block(**given)
    out = out if batch_first else out.transpose(0, 1)
    assert found["self_attn"].shape == (7, 4)
    assert_close(
        found["norm2"], torch.stack([tokens[~padding].mean(0) for tokens, padding in zip(out, mask, strict=True)])
    )
    assert_close(ra.layers(block, given, mask=False)["norm2"], out.flatten(1))


def test_what_does_not_vary_with_the_inputs_is_left_out():
    parts = {"position": nn.Embedding(6, 4), "token": nn.Embedding(9, 4)}
    parts["head"] = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
    model = Wrapped(lambda m, x: {"logits": m.head(m.token(x) + m.position(torch.arange(6)))}, **parts)
    assert list(ra.layers(model, torch.randint(9, (6, 6)))) == ["token", "head"]


def test_packed_sequences_and_several_arguments():
    gru, x, lengths = nn.GRU(2, 3, batch_first=True), torch.randn(5, 4, 2), torch.tensor([2, 4, 1, 3, 3])
    model = Wrapped(lambda m, x, n: m.rnn(pack_padded_sequence(x, n, True, False)), rnn=gru)
    expected = gru(x)[0] * (torch.arange(4) < lengths[:, None])[..., None]
    assert_close(ra.layers(model, (x, lengths))["rnn"], expected.flatten(1))


def test_a_model_that_draws_noise_keeps_the_first_axis_and_the_generator():
    model = Wrapped(lambda m, x: m.f(x + torch.randn_like(x)), f=nn.Linear(2, 3))
    x, state = torch.randn(7, 4, 2), torch.get_rng_state()
    with pytest.warns(match="row of f changes"):
        assert ra.layers(model, x)["f"].shape == (7, 12) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.rand, random.random])
def test_a_models_noise_is_repeatable_and_is_not_that_of_another_model(draw):
    def forward(m, x):
        return m.f(0 * x + torch.tensor([[draw()] for _ in x]))

    one, other = Wrapped(forward, f=nn.Linear(1, 2)), Wrapped(forward, f=nn.Linear(1, 2))
    x = torch.randn(200, 1)
    with pytest.warns(match="row of f changes"):
        first = ra.layers(one, x)
        of_other = ra.layers(other, x)
        draw()  # the caller's own draws must not matter
        again = ra.layers(one, x)
    assert torch.equal(again["f"], first["f"])
    assert ra.compare(first, against=of_other, metrics="cka", resamples=0).table.score.item() < 0.1


def test_a_time_first_loop_of_ones_own():
    def forward(m, x):
        h = torch.zeros(x.shape[1], 5)
        for v in m.inward(x):
            h = torch.tanh(v + m.w(h))
        return h

    found = ra.layers(Wrapped(forward, inward=nn.Linear(4, 5), w=nn.Linear(5, 5)), torch.randn(7, 20, 4))
    assert "w" not in found  # its first call is on the zeros
    assert len(found) == 7 and {len(z) for z in found.values()} == {20}


def test_a_time_first_model_with_noise_or_slow_inputs():
    vae = Wrapped(lambda m, x: m.f(m.rnn(x)[0][-1] + torch.randn(x.shape[1], 5)), rnn=nn.GRU(4, 5), f=nn.Linear(5, 2))
    with pytest.warns(match="row of f changes"):
        assert ra.layers(vae, torch.randn(7, 20, 4))["rnn"].shape == (20, 35)
    slow = torch.randn(20, 4) + 0.001 * torch.randn(7, 20, 4)
    assert ra.layers(nn.TransformerEncoderLayer(4, 2, 8), slow)["norm2"].shape == (20, 28)


def test_doubt_about_the_axis_is_left_to_the_user():
    model, x = Wrapped(lambda m, x: m.f(x - x.mean(0)), f=nn.Linear(4, 2)), torch.randn(20, 7, 4)
    with pytest.raises(InputError, match="20 inputs or, time first, 7; give axis=0 or axis=1"):
        ra.layers(model, x)
    assert ra.layers(model, x, axis=-2)["f"].shape == (7, 40)


def test_calls_of_a_module_on_anything_but_all_inputs_are_left_out():
    prototypes, x = torch.randn(40, 4), torch.randn(20, 4)
    assert list(ra.layers(Wrapped(lambda m, x: m.f(x) @ m.f(prototypes).T, f=nn.Linear(4, 2)), x)) == ["f"]
    in_parts = Wrapped(lambda m, x: torch.cat([m.f(part) for part in x.split(8)]), f=nn.Linear(4, 2))
    assert_close(ra.layers(in_parts, x), {"Wrapped": in_parts(x)})


def test_a_model_that_sorts_its_inputs_gets_a_warning():
    with pytest.warns(match="if the model sorts them"):
        ra.layers(Wrapped(lambda m, x: m.f(x[x[:, 0].argsort()]), f=nn.Linear(4, 2)), torch.randn(20, 4))


def test_nested_arguments_and_a_mask_as_large_as_the_batch():
    lstm, x, state = nn.LSTM(4, 3), torch.randn(5, 9, 4), tuple(torch.randn(2, 1, 9, 3))
    assert_close(ra.layers(lstm, (x, state))["LSTM"], lstm(x, state)[0].transpose(0, 1).flatten(1))
    block, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(6, 6, 4)
    causal = nn.Transformer.generate_square_subsequent_mask(6)
    assert_close(ra.layers(block, (x, causal))["norm2"], block(x, causal).flatten(1))


@pytest.mark.parametrize("name", list(MODELS)[:11])
def test_our_own_models(name):
    model, past = ra.make_model(name, 3, L=12, H=4), torch.randn(12, 12, 3)
    found, fewer = ra.layers(model, past), ra.layers(model, past[3:8])
    assert found and list(found) == list(fewer)
    for layer, z in found.items():
        assert_close(z[3:8], fewer[layer], atol=1e-4, rtol=1e-3)


def test_activations_are_never_taken_for_counters():
    found = ra.layers(nn.Sequential(nn.Linear(1, 4), nn.ReLU()), torch.linspace(-1, 1, 40)[:, None])
    result = ra.compare(found, against=found, metrics="cka", resamples=0)
    assert not any("set aside" in note for note in result.notes)
    np.testing.assert_allclose(np.diag(result.matrix()), 1)


def test_the_layers_of_a_model_are_not_taken_for_its_seeds():
    x = torch.randn(40, 3)
    first, second = (ra.layers(nn.Sequential(nn.Linear(3, 4), nn.Tanh()), x) for _ in range(2))
    with pytest.raises(InputError, match="'first' holds the layers of a model.* against="):
        ra.compare({"first": first, "second": second})

    one_layer_by_seed = {"0": first["1"], "1": second["1"]}
    result = ra.compare({"model": one_layer_by_seed, "input": x}, metrics="cka", resamples=0)
    assert any(note.startswith("seeds: 'model' 2") for note in result.notes)


@pytest.mark.parametrize("axis", [True, 1.0, "0", 3])
def test_an_axis_that_is_no_axis_of_x_is_refused(axis):
    with pytest.raises(InputError, match=f"axis is {axis!r}, .* a whole number from 0 to 2"):
        ra.layers(nn.Linear(3, 4), torch.randn(7, 5, 3), axis=axis)


@pytest.mark.parametrize(
    "model, x, message",
    [
        (np.tanh, torch.ones(4, 3), "give a torch module"),
        (nn.Linear(2, 2), torch.ones(4, 3), "the model fails with RuntimeError"),
        (nn.Linear(2, 2), torch.ones(0, 2), "no inputs"),
        (nn.Linear(2, 2), "text", "give a tensor"),
        (Wrapped(lambda m, x: x.sum()), torch.ones(4, 3), "no output of the model has a row"),
    ],
)
def test_bad_input_gets_one_line(model, x, message):
    with pytest.raises(InputError, match=message):
        ra.layers(model, x)
    assert torch.backends.mha.get_fastpath_enabled()


# Models that take a tokenizer's output


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.softmax, self.mix, self.norm = nn.Softmax(-1), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, h, mask):
        weights = self.softmax((h @ h.mT).masked_fill(mask[:, None] == 0, -1e9))
        mixed = self.mix((weights @ h).flatten(0, 1)).view_as(h)
        return (self.norm(h + mixed),)


class Bert(nn.Module):
    """Built and called as Hugging Face's encoders are."""

    def __init__(self, depth, width=8):
        super().__init__()
        self.word, self.position, self.kind = (nn.Embedding(n, width) for n in (20, 64, 2))
        self.layer = nn.ModuleList(Block(width) for _ in range(depth))
        self.pooler = nn.Linear(width, width)

    def forward(self, input_ids, attention_mask):
        h = self.word(input_ids) + self.position(torch.arange(input_ids.shape[1])[None]) + self.kind(0 * input_ids)
        for block in self.layer:
            [h] = block(h, attention_mask)
        return {"last_hidden_state": h, "pooler_output": self.pooler(h[:, 0])}


def tokenized(length, side="right", N=30):
    """The same sentences of 1 to 6 tokens, padded to a length."""
    generator = torch.Generator().manual_seed(0)
    sentences = [torch.randint(1, 20, (i % 6 + 1,), generator=generator) for i in range(N)]
    pads = [(0, length - len(ids)) if side == "right" else (length - len(ids), 0) for ids in sentences]
    input_ids = torch.stack([nn.functional.pad(ids, pad) for ids, pad in zip(sentences, pads, strict=True)])
    return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long()}


@pytest.mark.parametrize(
    "length, side", [(6, "right"), (8, "right"), (30, "right"), (11, "left")], ids=["least", "width", "N", "left"]
)
def test_padding_does_not_count(length, side):
    model = Bert(depth=2)
    found = ra.layers(model, tokenized(length, side))
    assert_close(found, ra.layers(model, tokenized(7)))
    for row, ids in enumerate(tokenized(6)["input_ids"]):
        alone = model(ids[ids > 0][None], torch.ones(1, int((ids > 0).sum())))
        assert_close(found["layer.1.norm"][row], alone["last_hidden_state"][0].mean(0))
        assert_close(found["pooler"][row], alone["pooler_output"][0])


def test_a_constant_layer_is_left_out_so_that_two_models_can_be_compared():
    shallow, deep = (ra.layers(Bert(depth), tokenized(9)) for depth in (1, 2))
    assert list(shallow) == ["word", "layer.0.softmax", "layer.0.mix", "layer.0.norm", "pooler"]
    assert ra.compare(shallow, against=deep, metrics="cka", resamples=0).matrix().shape == (5, 8)


def test_whole_blocks_can_be_asked_for():
    model, batch = Bert(depth=3), tokenized(9)
    blocks = ra.layers(model, batch, blocks=True)
    assert list(blocks) == ["layer.0", "layer.1", "layer.2"]
    assert_close(blocks["layer.2"], ra.layers(model, batch)["layer.2.norm"])
    assert list(ra.layers(model, batch, blocks=["layer.*", "pooler"])) == [*blocks, "pooler"]
    stages = nn.Sequential(nn.Linear(3, 4), *(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2)))
    assert list(ra.layers(stages, torch.randn(9, 3), blocks=True)) == ["1", "2"]


def test_a_mask_may_be_given_for_any_model():
    gru, x = nn.GRU(2, 3), torch.randn(6, 9, 2)
    lengths = torch.arange(9) % 6 + 1
    expected = torch.stack([gru(x[:length, i])[0].mean(0) for i, length in enumerate(lengths)])
    assert_close(ra.layers(gru, x, mask=torch.arange(6) < lengths[:, None])["GRU"], expected)


@pytest.mark.parametrize(
    "changes, options, message",
    [
        ({}, {"blocks": "encoder.*"}, "finds no module; give names from word, position, kind, layer, layer.0"),
        ({}, {"mask": torch.ones(30, 4)}, r"the mask has shape \(30, 4\), and x has shape \(30, 9\)"),
        ({}, {"mask": torch.zeros(30, 9)}, "a token in every row"),
        ({"decoder_attention_mask": torch.ones(30, 2)}, {}, "give the model's encoder alone"),
    ],
)
def test_a_bad_mask_or_block_gets_one_line(changes, options, message):
    with pytest.raises(InputError, match=message):
        ra.layers(Bert(depth=1), tokenized(9) | changes, **options)
