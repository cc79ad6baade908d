"""A stand-in for `vllm serve` on loopback. It answers from a tiny model in plain transformers, as vLLM 0.32 does."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from helpers import reference


class StandIn:
    """`faults` are used up one for each request for log-probabilities, and None is no fault.

    A fault is an HTTP status, "hang", "drop", or a function that spoils the reply. `requests` has each path and body.
    """

    def __init__(self, folder, root=None, context=600, key=None, faults=()):
        self.model = reference(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.cards = [{"id": "alias", "root": root or folder, "max_model_len": context}]
        self.key, self.faults, self.requests = key, list(faults), []
        self.keys = set()  # that it was sent
        self.closed = threading.Event()
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http.stand_in = self
        self.address = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closed.set()
        self.http.shutdown()
        self.http.server_close()

    def asked(self):
        """The rows of ids in each request for log-probabilities."""
        return [body["prompt"] for path, body in self.requests if path == "/v1/completions"]

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": self.cards}
        if body.get("model") != "alias" or path not in ("/tokenize", "/v1/completions"):
            return 404, {"error": {"message": "not found"}}
        if path == "/tokenize":
            return 200, {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])}
        if max(map(len, body["prompt"])) + body["max_tokens"] > self.cards[0]["max_model_len"]:
            return 400, {"error": {"message": "over the maximum context length"}}
        if max(map(max, body["prompt"])) >= self.model.config.vocab_size:
            return 400, {"error": {"message": "out of vocabulary"}}
        choices = [{"index": i, "prompt_logprobs": self.entries(ids)} for i, ids in enumerate(body["prompt"])]
        return 200, {"choices": choices[::-1]}  # Only `index` says which is which.

    @torch.no_grad()
    def entries(self, ids):
        log_p = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return [None, *({str(token): {"logprob": log_p[i, token].item()}} for i, token in enumerate(ids[1:]))]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.requests.append((self.path, body))
        server.keys.add(self.headers["Authorization"])
        fault = server.faults.pop(0) if server.faults and self.path == "/v1/completions" else None
        if fault == "hang":
            server.closed.wait(60)
        if fault in ("hang", "drop"):
            return
        status, reply = server.answer(self.path, body)
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            fault = 401
        if isinstance(fault, int):  # Some gateways repeat the request's headers in an error.
            status, reply = fault, {"error": {"message": f"refused {self.headers['Authorization']}"}}
        elif fault:
            reply = fault(reply) or reply
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Location", f"{server.address}/elsewhere")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
