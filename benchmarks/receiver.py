"""A loopback receiver that does next to nothing while the clock runs: it keeps bodies and reads them afterwards.

POST /<milliseconds> answers after that delay, and POST /ids with an ID for each row.
GET / says which rows came, and forgets them.
"""

import asyncio
import json
import re
import selectors
import sys

ID = re.compile(rb'"id": ?(\d+)')
bodies = []


def tally():
    ids, rows, sample = set(), 0, None
    while bodies:
        body = bodies.pop()
        found = ID.findall(body)
        ids.update(map(int, found))
        rows += len(found)
        sample = sample or sorted(json.loads(body)[0])
    return json.dumps({"rows": rows, "distinct": len(ids), "keys": sample}).encode()


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            method, path = head.split(b" ", 2)[:2]
            reply = b"{}"
            if method == b"POST":
                bodies.append(await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1])))
                if path == b"/ids":
                    reply = b"[%s]" % b",".join(b'{"id":"record-%s"}' % id for id in ID.findall(bodies[-1]))
                elif delay := int(path.strip(b"/")):
                    await asyncio.sleep(delay / 1000)
            else:
                reply = tally()
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(reply), reply))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port):
    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=2**22)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    # The default, epoll, rounds each delay up to the next millisecond.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        runner.run(main(int(sys.argv[1])))
