import asyncio
import os
import re
import threading

import pytest

from backends.base import Grammar
from backends.grammar_checks import check_grammar
from backends.grammar_compiler import GrammarCompiler
from backends.sandbox import MAX_BYTES, Sandbox
from schemas.errors import InvalidRequestError
from tests.support.models import byte_vocabulary


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ((re.match, "(a*)*b", "a" * 99), r"more than 0\.5 s"),
        ((bytearray, 2 * MAX_BYTES), "too large"),
        ((os._exit, 1), "too large"),
    ],
)
def test_runaway_work_fails_alone(call, words):
    sandbox = Sandbox(seconds=0.5)
    with pytest.raises(InvalidRequestError, match=words):
        sandbox.call(*call)
    assert sandbox.call(abs, -1) == 1


def test_errors_come_back_and_the_process_is_kept(loader):
    first = loader.sandbox.call(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        loader.sandbox.call(int, "a")
    assert loader.sandbox.call(os.getpid) == first != os.getpid()


@pytest.mark.parametrize(
    "ebnf",
    [
        'root ::= "a" root',
        'root ::= "x" | "y" loop\nloop ::= "|" other\nother ::= [a]* loop',
        'root ::= a{1000}\na ::= "é|\\""{1000}',
        'root ::= "\\u0000"{999999}',
        'root ::= Regex("a{999999}")',
    ],
)
def test_a_grammar_that_forces_endless_text_is_refused(ebnf):
    with pytest.raises(InvalidRequestError, match=r"can't end|isn't EBNF"):
        check_grammar(ebnf)


def test_recursion_that_can_end_is_allowed(loader):
    ebnf = 'root ::= "(" root ")" root | Item{0,999999}\nItem ::= "Regex(" [^"]* # comment'
    mask = GrammarCompiler(byte_vocabulary(), loader.sandbox).mask(Grammar(ebnf))
    for token in b"(Regex(a":
        mask.accept(token)
    assert mask.allows(ord(")"))


async def test_work_whose_request_has_ended_never_starts(tmp_path):
    sandbox, reached, go, ended = Sandbox(), *(threading.Event() for _ in range(3))

    def late():
        reached.set()
        go.wait(30)
        try:
            sandbox.call((tmp_path / "ran").touch)
        finally:
            ended.set()

    waiting = asyncio.create_task(sandbox.offload(late))
    await asyncio.to_thread(reached.wait, 30)
    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)
    go.set()
    assert await asyncio.to_thread(ended.wait, 30)
    assert not (tmp_path / "ran").exists()
