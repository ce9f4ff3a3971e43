"""The callers, and the checks on what they and the journal saw."""

import asyncio
import hashlib
import json
import random
import time
from collections import Counter, defaultdict, namedtuple

ORDERS_EACH = 4
REQUESTS_EACH = 2 * ORDERS_EACH + 4  # without a long chat
LONG_CHAT_EVERY, LONG_CHAT_TURNS = 50, 100
LARGE_FILE_EVERY = 20
CANCEL_AGAIN_SECONDS = 5  # one that overtakes its request on a frozen replica finds no task
STEPS = ("plan", "reserve", "approve", "ship")
# A replica that wakes may start the step it was about to, before it learns that it has lost it.
WAKING_SECONDS = 3

Entry = namedtuple("Entry", "text step saw process time")


class Wrong(Exception):
    pass


def long_chats(requests):
    """For each conversation the turns of its long chat, so that all come to `requests` or more."""
    turns = []
    while len(turns) * REQUESTS_EACH + sum(turns) < requests:
        is_long = len(turns) % LONG_CHAT_EVERY == 0
        turns.append(min(LONG_CHAT_TURNS, requests // 10) if is_long else 0)
    return turns


class Customers:
    def __init__(self, mesh):
        self.sent = []
        self.problems = []
        self.replies = self.repeated_cancels = 0
        self.kept = {}  # each request's messages in its conversation's final history
        self.replied_at = {}  # by the text of the message
        self.mix = Counter()  # of what has been done and checked
        self.last_reply_at = time.monotonic()
        self._mesh = mesh

    async def converse(self, number, chat_turns):
        """Orders to approve, a canceled task, a chat, two notes at once, and then the history."""
        name, draw = f"c{number}", random.Random(number)
        file = draw.randbytes(100_000 if number % LARGE_FILE_EVERY else 2_000_000)
        try:
            orders = [await self._order(name, f"{name}-order0", file)]
            await self._cancel(name, f"{name}-stall", after=draw.random())
            orders += [await self._order(name, f"{name}-order{n}") for n in range(1, ORDERS_EACH)]
            for n in range(chat_turns):
                orders.append(await self._note(name, f"{name}-chat{n}-{draw.randbytes(250).hex()}"))
            notes = await asyncio.gather(*(self._note(name, f"{name}-note{n}") for n in range(2)))
            history = json.loads((await self._ask(name, "history", "completed")).text)
            if f"{name}-stall" in history:  # it is there if it had begun
                history.remove(f"{name}-stall")
            if not any(self._tells(history, orders + each) for each in (notes, notes[::-1])):
                raise Wrong(f"wrong history of {name}: {history}, for {orders + notes}")
            self.mix.update(approvals=ORDERS_EACH, cancels=1, files=1, chats=bool(chat_turns))
        except Wrong as wrong:
            self.problems.append(str(wrong))

    def check_replies(self):
        for text, exchange in self.sent:
            if not exchange.replies:
                self.problems.append(f"lost: {text} ({exchange.task_id})")
            elif any(reply != exchange.replies[0] for reply in exchange.replies):
                self.problems.append(f"two outcomes of {text}: {exchange.replies}")

    def check_journal(self, lines, freezes):
        """Gives the number of steps that ran again because they were in progress."""
        runs = defaultdict(list)
        for entry in sorted((Entry(*json.loads(line)) for line in lines), key=lambda e: e.time):
            runs[entry.text].append(entry)
        for text, kept in self.kept.items():
            reached = 0
            for entry in runs[text]:
                step = STEPS.index(entry.step)
                # A step starts only once its predecessor is checkpointed, and so final.
                if entry.saw != kept[step]:
                    self.problems.append(f"a checkpointed step was replaced: {entry}, {kept}")
                waking = (
                    0 <= entry.time - at < WAKING_SECONDS for p, at in freezes if p == entry.process
                )
                message = f"signed-{text}" if step >= STEPS.index("approve") else text
                is_final = step < reached or entry.time > self.replied_at[message]
                if is_final and not any(waking):
                    self.problems.append(f"a checkpointed step ran again: {runs[text]}")
                reached = max(reached, step)
        return sum(len(runs[text]) - len(kept[1:]) for text, kept in self.kept.items())

    async def _order(self, name, text, file=None):
        files = [("order.pdf", "application/pdf", file)] if file else []
        question = await self._ask(name, text, "input-required", files)
        if not question.text.endswith(f"Ship {text}?"):
            raise Wrong(f"wrong question for {text}: {question.text}")
        answer = f"signed-{text}"
        shipped = await self._ask(name, answer, "completed")
        digest = hashlib.sha256(file).hexdigest()[:12] if file else "-"
        return text, ["plan -", "reserve -", f"approve {answer}", f"ship {digest}"], shipped.text

    async def _cancel(self, name, text, after):
        exchange = await self._send(name, text)
        await asyncio.sleep(after)
        await self._mesh.cancel(exchange.task_id)
        ending = asyncio.ensure_future(self._expect(text, exchange, "canceled"))
        try:
            while not (await asyncio.wait([ending], timeout=CANCEL_AGAIN_SECONDS))[0]:
                self.repeated_cancels += 1
                await self._mesh.cancel(exchange.task_id)
            ending.result()
        finally:
            ending.cancel()

    async def _note(self, name, text):
        return text, ["plan -", "reserve -"], (await self._ask(name, text, "completed")).text

    async def _ask(self, name, text, state, files=()):
        return await self._expect(text, await self._send(name, text, files), state)

    async def _send(self, name, text, files=()):
        exchange = await self._mesh.send(text, context=name, files=files)
        self.sent.append((text, exchange))
        return exchange

    async def _expect(self, text, exchange, state):
        while not exchange.replies:
            await asyncio.sleep(0.05)
        self.replies += 1
        self.last_reply_at, self.replied_at[text] = time.monotonic(), time.time()
        if "result" not in exchange.replies[0] or exchange.state != state:
            raise Wrong(f"wrong outcome of {text}: {exchange.replies[0]}")
        return exchange

    def _tells(self, history, requests):
        """Whether the history is exactly these requests, each ending as its caller was told."""
        kept, rest = {}, history
        for text, steps, reply in requests:
            kept[text], rest = rest[: len(steps) + 1], rest[len(steps) + 1 :]
            unmarked = [message.rsplit(" ", 1)[0] for message in kept[text]]
            if unmarked != [text, *(f"{text} {step}" for step in steps)] or kept[text][-1] != reply:
                return False
        if not rest:
            self.kept |= kept
        return not rest
