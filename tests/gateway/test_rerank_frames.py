"""What a model reads, against its tokenizer's own reading of the whole text."""

import asyncio
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from gateway.rerank.families import Classifier
from gateway.rerank.frames import PairFramer, TemplateFramer
from gateway.rerank.service import Reranker
from schemas.errors import SetupError
from schemas.rerank import RerankRequest
from tests.support.rerankers import answering_tokenizer, unigram_tokenizer


def sentencepiece_tokenizer():
    """Llama's kind: only the start of the whole text gets a space, and merges cross spaces."""
    merges = [("▁", "B"), ("▁", "R"), (".", "▁"), (":", "("), ("a", "."), ("b", "."), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *"▁\n.:()0123456789BRabelnqtv", *map("".join, merges)]
    return LlamaTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=merges)


TOKENIZERS = [answering_tokenizer, sentencepiece_tokenizer, unigram_tokenizer]
FORMS = [
    "{query}: {document} Relevant:",
    "{query}:{document}.\n{end}",
    "{query}{end}{document}{end} Relevant",
    "{query} {document}",
]


@cache
def framed(build, form):
    tokenizer = build()
    fields = {"query": "{{ messages[-2].content }}", "document": "{{ messages[-1].content }}"}
    return tokenizer, TemplateFramer(tokenizer, form.format(**fields, end="{{ eos_token }}"))


def windows(framer, query, document, length=512, **fields):
    seen = []

    class Backend:
        context_length = length

        async def run(self, pairs):
            seen.extend(list(pair.ids) for pair in pairs)
            return [0.0] * len(pairs)

    request = RerankRequest(query=query, documents=[], **fields)
    asyncio.run(Reranker(Classifier(Backend(), framer)).score(request, [document], ["document"]))
    return seen


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", TOKENIZERS)
@settings(max_examples=40)
@given(document=st.text(" .:(\nBa柏", max_size=5), query=st.text(" .:\nB", min_size=1, max_size=3))
def test_a_framed_document_equals_the_template_tokenised_whole(build, form, document, query):
    tokenizer, framer = framed(build, form)
    text = form.format(query=query, document=document, end=tokenizer.eos_token)
    assert windows(framer, query, document) == [tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", TOKENIZERS)
def test_each_window_has_the_template_once_and_nothing_is_lost(build, form):
    tokenizer, framer = framed(build, form)
    document = "".join(f"{number:02}" for number in range(40))
    before, after = form.format(query="q", document="#", end=tokenizer.eos_token).split("#")
    before, after = ("".join(each.split()) for each in (before, after))
    parts = []
    for ids in windows(framer, "q", document, length=40):
        text = "".join(tokenizer.decode(ids).split())
        assert (text.startswith(before), text.endswith(after), len(ids)) == (True, True, 40)
        parts.append(text.removeprefix(before).removesuffix(after))
    places = [(document.index(part), len(part)) for part in parts]
    assert {at for start, size in places for at in range(start, start + size)} == set(range(80))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[-1].content }} {{ messages[-1].content }}", "more than once"),
        ("{{ messages[-1].content }} ({{ messages[-1].content | length }})", "depends on the"),
    ],
)
def test_a_template_that_cannot_frame_a_window_is_refused(template, cause):
    with pytest.raises(SetupError, match=cause):
        TemplateFramer(answering_tokenizer(), template)


def test_a_tokenizer_that_reads_its_template_otherwise_is_refused():
    tokenizer = answering_tokenizer()
    tokenizer.split_special_tokens = True
    with pytest.raises(SetupError, match="reads its chat template differently"):
        TemplateFramer(tokenizer, "{{ messages[-1].content }}<|im_end|>")


def test_a_unigram_models_control_pieces_stay_text():
    tokenizer, text = unigram_tokenizer(), "a</s> <pad><s> <mask> <unk>"
    tokenizer.add_tokens(["word"])
    pair, template = PairFramer(tokenizer), framed(unigram_tokenizer, FORMS[2])[1]
    for framer, expected in ((pair, [0, 2, 2, 2]), (template, [2, 2])):
        (ids,) = windows(framer, text, text)
        assert [token for token in ids if token in tokenizer.all_special_ids] == expected
        assert tokenizer.decode(ids, skip_special_tokens=True).count(text) == 2
    assert windows(pair, "a word", "B 柏") == [tokenizer.encode("a word", "B 柏")]


def test_a_tag_that_the_template_writes_stays_text_in_a_callers_texts():
    tokenizer = answering_tokenizer()
    tokenizer.add_tokens(["<think>"])
    framer = TemplateFramer(tokenizer, "{{ messages | join(' ', 'content') }}<think>")
    (ids,) = windows(framer, "<think>", "<think>", instruction="<think>")
    assert ids.count(tokenizer.convert_tokens_to_ids("<think>")) == 1
    assert tokenizer.decode(ids).count("<think>") == 4
