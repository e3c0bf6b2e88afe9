"""A TCP relay that delays both ways: `python delay.py PORT TARGET_HOST TARGET_PORT SECONDS`."""

import asyncio
import sys
import time
from contextlib import suppress

port, target_host, target_port, delay_s = sys.argv[1:]


async def carry(reader, writer):
    queue = asyncio.Queue(1024)

    async def read():
        with suppress(OSError):
            while data := await reader.read(2**16):
                await queue.put((time.monotonic() + float(delay_s), data))
        await queue.put(None)

    reading = asyncio.create_task(read())
    with suppress(OSError):
        while item := await queue.get():
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
            await writer.drain()
    reading.cancel()
    writer.close()


async def relay(reader, writer):
    try:
        back, onward = await asyncio.open_connection(target_host, target_port)
    except OSError:
        writer.close()
    else:
        await asyncio.gather(carry(reader, onward), carry(back, writer))


async def main():
    await (await asyncio.start_server(relay, "127.0.0.1", port)).serve_forever()


asyncio.run(main())
