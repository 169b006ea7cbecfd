"""An OpenAI-compatible server on loopback that answers from a script."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-4f9c1d27b8e05a63"
MODEL = "scripted"


@dataclass
class Response:
    body: dict | str
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(text, *, finish="stop", usage=(100, 20), **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": MODEL, "choices": [choice]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return Response(body)


def failure(status, message, code=None, headers=None):
    return Response({"error": {"message": message, "type": "error", "code": code}}, status, headers or {})


def reply(source, strategy=None):
    return f"{f'Strategy: {strategy}' if strategy else 'Here it is.'}\n\n```python\n{source}\n```\n"


class LlmServer(ThreadingHTTPServer):
    """Each item of `script` answers one request: text, a Response, or a function of the prompt that gives either."""

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.keys = list(script), [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def environment(self):
        address = f"http://127.0.0.1:{self.server_port}/v1"
        return {"OPENAI_BASE_URL": address, "OPENAI_API_KEY": KEY, "KERNELHUB_MODEL": MODEL}

    @property
    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    def handle_error(self, request, address):
        """Tests kill clients in the middle of a request."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.append(self.headers["Authorization"])
        answer = self.server.script.pop(0) if self.server.script else failure(400, "The script has ended.")
        answer = answer(request["messages"][-1]["content"]) if callable(answer) else answer
        answer = completion(answer) if isinstance(answer, str) else answer
        body = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
