"""An OpenAI-compatible server that says what a test tells it to."""

import asyncio
import threading

from tests.support.upstreams import Upstream


class MockOpenAi(Upstream):
    """It answers with `message`, and streams `pieces`, among which an `Event` is waited for."""

    def __init__(self):
        super().__init__()
        self.message, self.finish_reason = {"content": "Hi"}, "stop"
        self.pieces = None
        self.started, self.cancelled = threading.Semaphore(0), threading.Semaphore(0)

    def routes(self):
        return super().routes() | {
            "/v1/chat/completions": lambda body: (
                self._stream() if "stream" in body else self._say()
            ),
            "/v1/embeddings": self._embed,
        }

    async def _say(self):
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
        usage["prompt_tokens_details"] = {"cached_tokens": 2}
        async for _ in self._stream():
            pass
        choice = {"index": 0, "message": self.message, "finish_reason": self.finish_reason}
        return {"choices": [choice], "usage": usage}

    async def _stream(self):
        self.started.release()
        for piece in self.pieces or [self.message]:
            if isinstance(piece, threading.Event):
                await self._until(piece)
            else:
                yield {"choices": [{"index": 0, "delta": piece, "finish_reason": None}]}
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": self.finish_reason}]}
        yield {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}

    async def _until(self, event):
        try:
            while not event.is_set():  # noqa: ASYNC110 (a thread can't be cancelled)
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            self.cancelled.release()
            raise

    async def _embed(self, body):
        """Like several real ones, it ignores `dimensions` and `encoding_format`."""
        rows = [
            {"index": at, "embedding": [len(text), 0.5]} for at, text in enumerate(body["input"])
        ]
        return {"data": rows[::-1], "usage": {"prompt_tokens": 4}}
