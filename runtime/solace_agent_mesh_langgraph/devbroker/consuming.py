"""One client's use of queues: creating them, binding to them and settling their messages."""

import asyncio
from collections.abc import Iterable

from .codes import (
    ALL_PERMISSIONS,
    BROWSER,
    DISCARD_SILENTLY,
    EXCLUSIVE,
    FAILED,
    MAY_CONSUME,
    MAY_DELETE,
    NON_EXCLUSIVE,
    TEMPORARY_QUEUE_PREFIX,
    Arg,
)
from .options import MAX_CONSUMERS
from .queues import Consumer, Queue
from .router import Client, Router
from .wire import Params, Refused, param


class Consuming:
    def __init__(self, router: Router, client: Client) -> None:
        self._router = router
        self._client = client
        self._consumers: dict[int, Consumer] = {}

    def create_queue(self, args: Params) -> bytes:
        if self._router.options.forbid_queues:
            raise Refused(403, "Permission Not Allowed")
        if existing := self._router.queues.get(args.text(Arg.QUEUE)):
            same = existing.exclusive == (args.get(Arg.ACCESS) != NON_EXCLUSIVE)
            raise Refused(400, "Already Exists" if same else "Endpoint Property Mismatch")
        queue = self._add_queue(args, durable=True)
        queue.owner, queue.permissions = self._client.user, args.number(Arg.OTHERS_PERMISSIONS)
        queue.quota = min(queue.quota, args.number(Arg.QUOTA_MB) * 2**20 or queue.quota)
        queue.rejects_when_full = not args.number(Arg.FLAGS) & DISCARD_SILENTLY
        return b""

    def delete_queue(self, args: Params) -> bytes:
        queue = self._router.queue(args.text(Arg.QUEUE))
        queue.require(MAY_DELETE, self._client.user)
        if not queue.durable:
            raise Refused(403, "Permission Not Allowed")
        self._router.delete_queue(queue)
        return b""

    def bind(self, args: Params) -> bytes:
        if Arg.QUEUE not in args or Arg.SELECTOR in args or args.get(Arg.FLOW_TYPE) == BROWSER:
            raise Refused(400, "Not Supported")
        if len(self._consumers) >= MAX_CONSUMERS:
            raise Refused(503, "Max clients exceeded for queue")
        queue = self._queue_to_bind(args)
        consumer = Consumer(
            id=next(self._router.flow_ids),
            client_name=self._client.name,
            line=self._client.line,
            queue=queue,
            window=args.number(Arg.WIDE_WINDOW) or args.number(Arg.WINDOW),
            wants_updates=Arg.WANTS_UPDATES in args,
        )
        self._consumers[consumer.id] = consumer
        active = queue.attach(consumer, args.number(Arg.LAST_RECEIVED))
        return (
            param(Arg.FLOW, consumer.id.to_bytes(4))
            + param(Arg.LAST_ACKED, bytes(8))
            + param(Arg.ACCESS, EXCLUSIVE if queue.exclusive else NON_EXCLUSIVE)
            + param(Arg.ACTIVE, active.to_bytes())
            + param(Arg.PERMISSIONS, ALL_PERMISSIONS.to_bytes(4))
            + param(Arg.MAX_UNACKED, queue.max_unacked.to_bytes(4))
        )

    def unbind(self, args: Params) -> bytes:
        if consumer := self._consumers.get(args.number(Arg.FLOW)):
            self._release(consumer, linger=0)
        return param(Arg.FLOW, args[Arg.FLOW])

    def acknowledge(self, args: Params, settlements: Iterable[bytes]) -> None:
        """One frame confirms receipt, moves the window, and settles ranges of messages."""
        consumer = self._consumers.get(args.number(Arg.FLOW))
        if consumer is None:
            return
        consumer.confirm_receipt(args.number(Arg.LAST_ACKED))
        if window := args.get(Arg.WIDE_WINDOW) or args.get(Arg.WINDOW):
            consumer.window = int.from_bytes(window)
        for span in settlements:  # u64 low | u64 high | optional u8 outcome
            entries = consumer.take(int.from_bytes(span[:8]), int.from_bytes(span[8:16]))
            if int.from_bytes(span[16:]) == FAILED:
                consumer.queue.put_back(entries)
            else:
                consumer.queue.discard(entries)
        consumer.queue.dispatch()

    def dispatch(self) -> None:
        for consumer in self._consumers.values():
            consumer.queue.dispatch()

    def close(self) -> None:
        for consumer in self._consumers.values():
            consumer.window = 0  # so that one dying flow does not hand work to another
        for consumer in list(self._consumers.values()):
            self._release(consumer, self._router.options.linger)

    def _queue_to_bind(self, args: Params) -> Queue:
        name = args.text(Arg.QUEUE)
        if name.startswith(TEMPORARY_QUEUE_PREFIX) and name not in self._router.queues:
            if self._router.options.forbid_queues == "all":
                raise Refused(403, "Permission Not Allowed")
            return self._add_queue(args, durable=False)
        queue = self._router.queue(name)
        if not queue.durable and queue.consumers:
            raise Refused(503, "Max clients exceeded for queue")
        queue.require(MAY_CONSUME, self._client.user)
        if queue.deletion:
            queue.deletion.cancel()
        return queue

    def _add_queue(self, args: Params, *, durable: bool) -> Queue:
        return self._router.add_queue(
            args.text(Arg.QUEUE),
            durable=durable,
            exclusive=args.get(Arg.ACCESS) != NON_EXCLUSIVE,
            respects_ttl=bool(args.number(Arg.RESPECT_TTL)),
            max_redelivery=args.number(Arg.MAX_REDELIVERY),
        )

    def _release(self, consumer: Consumer, linger: float) -> None:
        del self._consumers[consumer.id]
        queue = consumer.queue
        queue.detach(consumer)
        if queue.durable:
            return
        if linger:
            loop = asyncio.get_running_loop()
            queue.deletion = loop.call_later(linger, self._router.delete_queue, queue)
        else:
            self._router.delete_queue(queue)
