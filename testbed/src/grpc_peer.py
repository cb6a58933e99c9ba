"""A gRPC server and client for the tests. Messages are plain bytes, so no schema is needed.

    grpc_peer.py serve ADDRESS
    grpc_peer.py call ADDRESS METHOD ATTEMPTS [NAME=VALUE ...]
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

TIMEOUT_SECONDS = 30


def echo_message(message: bytes, _context: grpc.ServicerContext) -> bytes:
    return message


def run_server(address: str) -> None:
    """Echoes every method until standard input closes."""

    class EchoHandler(grpc.GenericRpcHandler):  # type: ignore[misc]
        def service(self, _details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
            return grpc.unary_unary_rpc_method_handler(echo_message)

    server = grpc.server(ThreadPoolExecutor(4), [EchoHandler()])
    server.add_insecure_port(address)
    server.start()
    sys.stdin.read()
    server.stop(None)


def build_service_config(max_attempts: int) -> str:
    """Returns a retry policy with a 1 ms backoff, which a server's pushback overrides."""
    policy = {
        "maxAttempts": max_attempts,
        "initialBackoff": "0.001s",
        "maxBackoff": "0.001s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
    }
    return json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})


def call_method(address: str, method: str, max_attempts: int, fields: list[str]) -> None:
    """Calls `method` with the NAME=VALUE metadata in `fields`, and prints the result as JSON."""
    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
    if max_attempts > 1:
        options.append(("grpc.service_config", build_service_config(max_attempts)))
    metadata = [tuple(field.split("=", 1)) for field in fields]
    with grpc.insecure_channel(address, options) as channel:
        start_time = time.monotonic()
        result = channel.unary_unary(method).future(b"hello", TIMEOUT_SECONDS, metadata)
        code = result.code()
        result_json = {
            "code": code.name,
            "details": result.details() or "",
            "message": result.result().decode() if code == grpc.StatusCode.OK else "",
            "metadata": [*result.initial_metadata(), *result.trailing_metadata()],
            "seconds": time.monotonic() - start_time,
        }
    print(json.dumps(result_json))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", address]:
            run_server(address)
        case ["call", address, method, max_attempts, *fields]:
            call_method(address, method, int(max_attempts), fields)
        case _:
            sys.exit(__doc__)
