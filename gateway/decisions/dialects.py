"""A request in either format, answered in the same one."""

import asyncio

from gateway.decisions import openai, systemone
from gateway.decisions.decider import Decider
from schemas.openai_decisions import DecisionReply, DecisionRequest
from schemas.systemone import SystemOneReply, SystemOneRequest

Request = SystemOneRequest | DecisionRequest


async def answer(decider: Decider, name: str, request: Request) -> SystemOneReply | DecisionReply:
    if isinstance(request, SystemOneRequest):
        inquiry = await asyncio.to_thread(systemone.read_request, request)
        return systemone.write_reply(request, name, await decider.decide(inquiry, request.readout))
    inquiry = await asyncio.to_thread(openai.read_request, request)
    return openai.write_reply(request, name, await decider.decide(inquiry, request.readout))
