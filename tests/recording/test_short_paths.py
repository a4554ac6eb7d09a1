"""Whole batches of plain text take short paths, which must give what a cell at a time would."""

import hashlib
import html
import json
import re

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from metricsbus.recording.host_tokens import HostTokens
from metricsbus.sinks.tensorboard import _literals
from metricsbus.store.structure import pack, unpack
from metricsbus.tensors.layout import SequenceLayout
from metricsbus.text.content import content_of, plain_content, prompt_id

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
texts = st.lists(st.sampled_from(["a" * 17, "x" * 70, "é", " ", "\n", "\t", "<&>", "user: "]), max_size=8).map("".join)
chats = st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": texts}), min_size=1)


@seeded
@given(chats)
def test_a_plain_chat_is_rendered_hashed_and_stored_like_any_other(chat):
    content = plain_content(chat)
    assert content == content_of(chat, str)
    assert unpack(*pack(content))[0].messages == chat
    assert prompt_id(chat) == hashlib.blake2b(json.dumps(chat, sort_keys=True).encode(), digest_size=8).hexdigest()
    assert plain_content(chat, generated=True) in (None, content_of(chat, str, generated=True))


@seeded
@given(st.lists(texts, min_size=1))
def test_tensorboards_cells_are_folded_and_escaped_line_by_line(cells):
    def literal(text):
        lines = [re.findall(r".{1,72}$|.{1,71} |.{72}", line) for line in text.split("\n")]
        return "<br>".join("&#10;".join(map(html.escape, parts)) for parts in lines).replace("\t", "&#9;")

    assert _literals(cells) == list(map(literal, cells))


@seeded
@given(st.lists(st.lists(st.sampled_from(["padding", "prompt", "counted"]), min_size=5, max_size=5), min_size=1))
def test_a_sequences_tokens_and_sums_are_those_of_its_row(rows):
    kinds, ids = np.array(rows), torch.arange(5 * len(rows)).view(-1, 5)
    layout = SequenceLayout(torch.from_numpy(kinds != "padding"), len(rows))
    # The values are a view that is not contiguous, as a trainer's often are.
    tokens = HostTokens(layout, ids, torch.from_numpy(kinds == "counted"), kl=ids.T.contiguous().T * 0.5)
    for span, kept in (("all", kinds != "padding"), ("counted", kinds == "counted"), ("uncounted", kinds == "prompt")):
        expected = [row[mask].tolist() for row, mask in zip(ids.numpy(), kept, strict=True)]
        assert [found.tolist() for found in tokens.read("ids", span, range(len(rows)))] == expected
    assert tokens.sums("kl").tolist() == (ids.numpy() * (kinds == "counted") / 2).sum(1).tolist()
