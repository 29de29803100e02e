"""The server beside Infinity over HTTP on loopback, and a soak test. WORK is from `serving.py prepare`.

    python benchmarks/serving_http.py compare WORK --infinity PATH_OF_infinity_emb
    python benchmarks/serving_http.py soak WORK --seconds 600

Mixed traffic is a fixed list of requests that eight clients work through: four in five are small (a query,
or two passages to rerank) and the fifth has 16 passages. infinity-emb 0.0.78 needs transformers<4.49 and
optimum<2, and for ONNX two one-line patches: optimum's import of torch.onnx.symbolic_opset14, which has
moved, and the `file_name` that Infinity passes, which must be a bare name.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil

from serving import InProcess

CLIENTS = 8


class Traffic:
    def __init__(self, work):
        load = json.loads((work / "workload.json").read_bytes())
        self.reranks, self.passages, self.queries = (
            load["kind"] == "reranker",
            load["passages"],
            load["queries"],
        )

    def mixed(self, count):
        rng = random.Random(0)
        for index in range(count):
            query = rng.choice(self.queries)
            if index % 5 == 0:
                yield query, rng.sample(self.passages, 16)
            else:
                yield query, rng.sample(self.passages, 2) if self.reranks else [query]

    def encode(self, query, texts):
        path = "/v1/rerank" if self.reranks else "/v1/embeddings"
        body = {"query": query, "documents": texts} if self.reranks else {"input": texts}
        data = json.dumps(body | {"model": "m"}).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        return f"{head}Connection: close\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data

    def values(self, answer):
        if self.reranks:
            return [
                item["relevance_score"] for item in sorted(answer["results"], key=lambda item: item["index"])
            ]
        return [item["embedding"] for item in answer["data"]]


async def ask(port, request, leave_after=None):
    """The status and the body. Plain sockets keep the load generator's share of the CPU small."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request)
        if leave_after is not None:
            await asyncio.sleep(leave_after)
            return None, b""
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].split()[0])
        return int(head.split()[1]), await reader.readexactly(length)
    finally:
        writer.close()


def drive(port, traffic, requests, clients, rate=None):
    """Texts a second, and each request's seconds. With a `rate` of texts, requests arrive at random times."""
    pending, times = enumerate(traffic.encode(*request) for request in requests), np.zeros(len(requests))
    total = sum(len(texts) for _, texts in requests)
    arrivals = np.sort(np.random.default_rng(0).random(len(requests))) * (total / rate if rate else 0)

    async def client():
        for index, request in pending:
            await asyncio.sleep(start + arrivals[index] - time.perf_counter())
            sent = time.perf_counter()
            status, body = await ask(port, request)
            assert status == 200, body[:500]
            times[index] = time.perf_counter() - sent

    async def everyone():
        await asyncio.gather(*(client() for _ in range(clients)))

    start = time.perf_counter()
    asyncio.run(everyone())
    return total / (time.perf_counter() - start), times


@contextmanager
def started(command, log):
    """Yields the process and the port that replaces PORT in `command`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(word).replace("PORT", str(port)) for word in command]
    environment = os.environ | {"DO_NOT_TRACK": "1", "INFINITY_HOME": str(log.parent / "cache")}
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        yield process, port
    finally:
        process.terminate()
        process.wait()


def wait(process, port):
    while process.poll() is None:
        try:
            return httpx.get(
                f"http://127.0.0.1:{port}/health", trust_env=False, verify=False
            ).raise_for_status()
        except httpx.TransportError:
            time.sleep(0.3)
    raise SystemExit(f"{process.args[0]} ended. Its log is in WORK.")


def our_server(work, traffic, *settings):
    kind = "rerank" if traffic.reranks else "embed"
    return [
        sys.executable,
        "-m",
        "embedsmith",
        kind,
        "deploy",
        f"model_dir={work}",
        "host_port=PORT",
        *settings,
    ]


def show(title, results, small):
    print(f"{title:48}texts/s   ours is   p99 ms   small: p50 ms   p99 ms")
    for name, (rate, times) in results.items():
        slowest, (middle, tail) = (
            1000 * np.percentile(times, 99),
            1000 * np.percentile(times[small], [50, 99]),
        )
        ratio = results["embedsmith"][0] / rate
        print(f"{name:48}{rate:7.1f}{ratio:9.2f}x{slowest:9.0f}{middle:16.0f}{tail:9.0f}")


def compare(arguments, traffic):
    work = arguments.work.resolve()
    commands = {"embedsmith": our_server(work, traffic)}
    for setting in arguments.settings if arguments.infinity else ():
        folder, size = setting.split(":")
        commands[f"Infinity, {folder}, batch {size}"] = [
            *(
                arguments.infinity,
                "v2",
                "--model-id",
                work / folder,
                "--served-model-name",
                "m",
                "--device",
                "cpu",
            ),
            *("--engine", "torch" if folder == "model" else "optimum", "--pooling-method", "mean"),
            *("--batch-size", size, "--host", "127.0.0.1", "--port", "PORT", "--url-prefix", "/v1"),
            *("--no-model-warmup", "--onnx-disable-optimize", "--log-level", "warning"),
        ]
    mixed = list(traffic.mixed(arguments.requests))
    small = np.array([len(texts) < 16 for _, texts in mixed])
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(started(command, work / f"server-{index}.log"))
            for index, (name, command) in enumerate(commands.items())
        }
        for process, port in servers.values():
            wait(process, port)
            drive(port, traffic, mixed[:2], 2)
        full = {name: drive(port, traffic, mixed, CLIENTS) for name, (_, port) in servers.items()}
        show(f"{CLIENTS} clients", full, small)
        # A client that waits offers a faster server more work, so latency is compared at one load as well.
        rival = max(list(full)[1:] or full, key=lambda name: full[name][0])
        load = 0.8 * full[rival][0]
        paced = {
            name: drive(servers[name][1], traffic, mixed, len(mixed), load) for name in ("embedsmith", rival)
        }
        show(f"{load:.0f} texts/s offered", paced, small)

        query, texts, run = traffic.queries[0], traffic.passages[:128], InProcess(work)
        items = [(query, text) for text in texts] if traffic.reranks else texts
        run(items[:8])
        start = time.perf_counter()
        run(items)
        inside = len(items) / (time.perf_counter() - start)
        bulk = [(query, texts[at : at + 32]) for at in range(0, len(texts), 32)]
        rate, _ = drive(servers["embedsmith"][1], traffic, bulk, 1)
        print(f"bulk, 32 a request: {rate:.1f} texts/s, {rate / inside:.0%} of {inside:.1f} in process")


def soak(arguments, traffic):
    """Requests arrive at twice the rate at which they can be answered, and one client in ten leaves."""
    traffic.passages, traffic.queries = traffic.passages[:64], traffic.queries[: 1 if traffic.reranks else 40]
    command = our_server(arguments.work, traffic, "max_queued_texts=256")
    with started(command, arguments.work / "soak.log") as (process, port):
        wait(process, port)
        server, solo = psutil.Process(process.pid), {}
        busy = sum(server.cpu_times()[:2])
        drive(port, traffic, list(traffic.mixed(40)), CLIENTS)
        capacity = 40 * len(server.cpu_affinity()) / (sum(server.cpu_times()[:2]) - busy)
        for text in traffic.passages + traffic.queries:
            _, body = asyncio.run(ask(port, traffic.encode(traffic.queries[0], [text])))
            (solo[text],) = traffic.values(json.loads(body))
        outcomes, rng = Counter(), random.Random(1)

        async def one(query, texts):
            request, leave_after = traffic.encode(query, texts), None
            if rng.random() < 0.1:  # half of them in the middle of the body
                request, leave_after = request[: rng.choice([None, -10])], rng.random() / 2
            try:
                status, body = await ask(port, request, leave_after)
            except (OSError, EOFError) as error:
                outcomes[f"WRONG: {type(error).__name__}"] += 1
                return
            if status == 200 and traffic.values(json.loads(body)) == [solo[text] for text in texts]:
                outcomes["right"] += 1
            elif status == 429 and json.loads(body)["error"]["type"] == "rate_limit_error":
                outcomes["429"] += 1
            else:
                outcomes[f"WRONG: {status}" if status else "left"] += 1

        async def load():
            total, due = int(2 * capacity * arguments.seconds), time.monotonic()
            async with asyncio.TaskGroup() as group:
                for index, request in enumerate(traffic.mixed(total), 1):
                    due += rng.expovariate(2 * capacity)
                    await asyncio.sleep(due - time.monotonic())
                    group.create_task(one(*request))
                    if index % (total // 10) == 0:
                        memory = f"{server.memory_info().rss / 2**20:.1f} MiB"
                        print(f"{index / total:4.0%}  {memory}  {dict(outcomes)}", flush=True)

        print(f"capacity {capacity:.1f} requests/s; offering {2 * capacity:.1f}", flush=True)
        asyncio.run(load())
        print(dict(outcomes))
    if process.returncode or any(name.startswith("WRONG") for name in outcomes):
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["compare", "soak"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--infinity")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=[
            "model:8",
            "peer-model_int8:4",
            "peer-model_O3_int8:1",
            "peer-model_O3_int8:4",
        ],
        help="Infinity's, as FOLDER:BATCH_SIZE. The folder `model` is run in torch.",
    )
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=600)
    parsed = parser.parse_args()
    {"compare": compare, "soak": soak}[parsed.action](parsed, Traffic(parsed.work))
