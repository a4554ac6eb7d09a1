import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from metricsbus import SequenceLayout
from metricsbus.core import Rollout, collate_rollouts, logprobs, token_logprobs
from tests.core.support import alone, assert_close, gradient, rollouts
from tests.support import tiny

SIZES = {"vocab_size": 13, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
MODELS = {
    "llama": ("llama", SIZES | HEADS),
    "eager": ("llama", SIZES | HEADS | {"attn_implementation": "eager"}),
    "capped logits": ("gemma2", SIZES | HEADS | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 4}),
    "absolute positions": ("gpt2", {"vocab_size": 13, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "experts": ("mixtral", SIZES | HEADS | {"num_local_experts": 4}),
}


def build(kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def left_padded(made):
    batch = collate_rollouts(made, tiny.PAD)
    gaps = (batch["attention_mask"] == 0).sum(1).tolist()
    return {k: torch.stack([row.roll(gap) for row, gap in zip(v, gaps, strict=True)]) for k, v in batch.items()}


def listed(made):
    """Packed, with cu_seq_lens_q alone for boundaries, an attention mask of ones, and labels."""
    batch = collate_rollouts(made, tiny.PAD, padding_free=True)
    lengths = torch.tensor([0] + [len(r.prompt_ids + r.completion_ids) for r in made])
    ids = batch["input_ids"]
    labels = ids.masked_fill(batch["completion_mask"] == 0, -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": ids * 0 + 1, "cu_seq_lens_q": lengths.cumsum(0)}


FORMS = {
    "padded": lambda made: collate_rollouts(made, tiny.PAD, pad_to_multiple_of=16),
    "left padded": left_padded,
    "packed": lambda made: collate_rollouts(made, tiny.PAD, padding_free=True),
    "listed": listed,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_each_sequence_scores_as_it_does_alone(name, form, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 13 * 5)
    model, made = build(*MODELS[name]), rollouts()
    assert model.config.use_cache  # which lets packed sequences leak, unless the core turns it off
    scored = token_logprobs(model, FORMS[form](made), temperature=0.7)
    expected = [alone(model, r.prompt_ids, r.completion_ids, 0.7) for r in made]
    expected_logprobs, expected_entropy = map(torch.cat, zip(*expected, strict=True))
    assert_close(scored.logprobs[scored.mask], expected_logprobs)
    assert_close(scored.entropy[scored.mask], expected_entropy)
    assert not scored.logprobs[~scored.mask].any()
    assert_close(
        gradient(scored.logprobs.mean(), model), gradient(expected_logprobs.sum() / scored.mask.numel(), model)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunk", [7, 21, 130, 10_000])
def test_a_slice_of_logits_is_scored_in_float32(dtype, chunk, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", chunk)
    torch.manual_seed(0)
    logits, targets = torch.randn(3, 9, 7).to(dtype)[:, :-1], torch.randint(1, 7, (3, 8))
    logits[0, 0, 0] = -torch.inf
    scaled = logits.float() / 2
    distribution = torch.distributions.Categorical(logits=scaled)
    expected = (distribution.log_prob(targets), distribution.entropy(), scaled.mean(-1), scaled.argmax(-1) == targets)
    assert_close(logprobs.score_targets(logits, targets, 2.0), expected)


def test_no_token_is_scored_from_its_neighbour():
    made = [Rollout([2], [3] * size, None, "length", 0) for size in (2, 6)]
    batch = collate_rollouts(made, tiny.PAD, padding_free=True)
    batch["completion_mask"][:] = 1  # even if a sequence's first token asks to be
    chances = torch.full((13,), (1 - 1 / torch.e) / 12).index_fill(0, torch.tensor(3), 1 / torch.e)
    scored = token_logprobs(chances.log().expand(1, 10, 13), batch)
    assert_close(scored.layout.sum(scored.logprobs), torch.tensor([-2.0, -6.0]))


def test_padding_at_the_end_of_a_pack_is_left_out():
    batch = collate_rollouts(rollouts(2), tiny.PAD, padding_free=True)
    longer = {name: torch.nn.functional.pad(values, (0, 3)) for name, values in batch.items()}
    scored = token_logprobs(tiny.model(), longer, layout=SequenceLayout.from_batch(longer, tiny.PAD))
    assert len(scored.layout) == 2
    assert_close(scored.logprobs[:, :-3], token_logprobs(tiny.model(), batch).logprobs)


def test_the_logits_of_a_whole_batch_never_exist(monkeypatch):
    vocab, rows_seen = 1009, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocab,) and result.shape[0] != 16:
                rows_seen.append(result.numel() // vocab)
            return result

    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", vocab * 5)
    model, batch, saved = tiny.model(vocab_size=vocab), collate_rollouts(rollouts(12), tiny.PAD), []
    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            scored = token_logprobs(model, batch)
        scored.logprobs.sum().backward()
    assert max(rows_seen) == 5 < scored.mask.sum()
    assert not [shape for shape in saved if vocab in shape]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("mamba", {"vocab_size": 13, "hidden_size": 16, "num_hidden_layers": 1}, "state from token to token"),
        ("lfm2", SIZES | HEADS | {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("bloom", {"vocab_size": 13, "hidden_size": 16, "n_layer": 1, "n_head": 2}, "moved the next one's logits"),
    ],
)
def test_a_model_that_leaks_is_refused_a_pack_and_allowed_padding(kind, options, reason):
    model, made = build(kind, options), rollouts(2)
    with pytest.raises(ValueError, match=f"cannot keep packed sequences apart.*{reason}"):
        token_logprobs(model, collate_rollouts(made, tiny.PAD, padding_free=True))
    scored = token_logprobs(model, collate_rollouts(made, tiny.PAD))
    assert_close(
        scored.logprobs[scored.mask], torch.cat([alone(model, r.prompt_ids, r.completion_ids)[0] for r in made])
    )


def test_the_trials_leave_the_model_and_the_random_stream_alone():
    model = tiny.model(attention_dropout=0.5).train()
    batch = collate_rollouts(rollouts(), tiny.PAD, padding_free=True)
    results = []
    for _ in range(2):  # only the first call makes trials
        torch.manual_seed(1)
        results.append(token_logprobs(model, batch).logprobs)
    assert torch.equal(*results)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_a_batch_with_nothing_to_score_has_a_zero_gradient():
    model = tiny.model()
    scored = token_logprobs(model, collate_rollouts(rollouts(), tiny.PAD, mask_truncated=True))
    assert not scored.mask.any()
    assert not gradient(scored.logprobs.sum(), model).any()


def test_mistakes_are_named():
    batch = collate_rollouts(rollouts(), tiny.PAD)
    with pytest.raises(ValueError, match="unshifted"):
        token_logprobs(torch.zeros(*batch["input_ids"].shape, 13)[:, 1:], batch)
    with pytest.raises(ValueError, match="needs input_ids"):
        token_logprobs(tiny.model(), {"labels": batch["input_ids"]})
    with pytest.raises(ValueError, match="temperature must be above 0"):
        token_logprobs(tiny.model(), batch, temperature=0)


def test_importing_the_core_loads_no_trainer_library():
    code = "import sys, metricsbus.core; print([name for name in ('trl', 'vllm', 'peft') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
