"""Starts child processes, by the method that the message names, and stops them."""

import asyncio
import multiprocessing
import signal
import time


def use_children(method):
    context = multiprocessing.get_context(method)
    children = [context.Process(target=time.sleep, args=(60,)) for _ in range(3)]
    for child in children:
        child.start()
        child.terminate()  # at once, while the child may still be starting
        child.join()
    with context.Pool(1) as pool:
        results, wakeup = pool.map(abs, [-1, -2]), pool.apply(signal.set_wakeup_fd, [-1])
        pool.apply_async(time.sleep, [60])
    return f"{[child.exitcode for child in children]} {results} {wakeup}"


async def graph(method):
    program = await asyncio.create_subprocess_exec("sleep", "60")
    program.terminate()
    return f"{await asyncio.to_thread(use_children, method)} {await program.wait()}"
